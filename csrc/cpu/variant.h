// Every .cpp file in this folder is compiled once per variant, and one is chosen at run time.
#pragma once

namespace sensorserve::cpu {

enum class Variant { portable, avx2, avx512 };

}  // namespace sensorserve::cpu
