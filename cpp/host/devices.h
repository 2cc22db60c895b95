// Descriptions of GPUs, for planning where there is none.
#pragma once

#include <map>
#include <string>

#include "base/device.h"

namespace fmha {

// One real GPU for each compute capability, by the name of its target, such as "sm_86".
inline const std::map<std::string, Device>& described_devices() {
  constexpr int kKiB = 1024;
  static const std::map<std::string, Device> devices{
      {"sm_50", {50, 5, 48 * kKiB, 2048 * kKiB}},         // GTX 750 Ti
      {"sm_52", {52, 24, 48 * kKiB, 3072 * kKiB}},        // M40
      {"sm_60", {60, 56, 48 * kKiB, 4096 * kKiB}},        // P100
      {"sm_61", {61, 28, 48 * kKiB, 2816 * kKiB}},        // GTX 1080 Ti
      {"sm_70", {70, 80, 96 * kKiB, 6144 * kKiB}},        // V100
      {"sm_75", {75, 40, 64 * kKiB, 4096 * kKiB}},        // T4
      {"sm_80", {80, 108, 163 * kKiB, 40960 * kKiB}},     // A100
      {"sm_86", {86, 82, 99 * kKiB, 6144 * kKiB}},        // RTX 3090
      {"sm_89", {89, 128, 99 * kKiB, 73728 * kKiB}},      // RTX 4090
      {"sm_90", {90, 132, 227 * kKiB, 51200 * kKiB}},     // H100
      {"sm_100", {100, 148, 227 * kKiB, 129024 * kKiB}},  // B200
      {"sm_120", {120, 170, 99 * kKiB, 98304 * kKiB}},    // RTX 5090
  };
  return devices;
}

}  // namespace fmha
