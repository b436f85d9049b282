#pragma once

struct __half {
  unsigned short bits;
};

float __half2float(__half x);
__half __float2half(float x);
