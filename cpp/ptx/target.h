// Which instructions a kernel may use.
#pragma once

namespace fmha::ptx {

// A compute capability, as major * 10 + minor. The generated source defines it. It may be lower than the one
// being compiled for, so that a new GPU can run an old one's code.
constexpr int kInstructionSet = FMHA_INSTRUCTION_SET;

}  // namespace fmha::ptx
