// Descriptions of GPUs, for planning where there is none.
#pragma once

#include <map>
#include <string>

#include "base/device.h"

namespace fmha {

// One real GPU for each compute capability, by the name of its target, such as "sm_86".
const std::map<std::string, Device>& described_devices();

}  // namespace fmha
