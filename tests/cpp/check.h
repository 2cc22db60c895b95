#pragma once

#include <cstdio>
#include <cstdlib>

inline long checks_made = 0;

#define CHECK(...)                                                           \
  do {                                                                       \
    ++checks_made;                                                           \
    if (!(__VA_ARGS__)) {                                                    \
      std::fprintf(stderr, "%s:%d: %s\n", __FILE__, __LINE__, #__VA_ARGS__); \
      std::exit(1);                                                          \
    }                                                                        \
  } while (false)

inline void report() { std::printf("%ld\n", checks_made); }
