#pragma once

#include "core/base/random_access_reader.h"

namespace slideaug {

// Pickle protocol 2 has no bytes type, so Python stores bytes as UTF-8 text with one code point per
// byte. Both functions scan their input once to build an index, and then convert on demand.

absl::StatusOr<RandomAccessReader> ConvertLatin1ToUtf8(const RandomAccessReader& latin1);
absl::StatusOr<RandomAccessReader> ConvertUtf8ToLatin1(const RandomAccessReader& utf8);

}  // namespace slideaug
