#pragma once

#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "core/io/bags/bag.h"

// The identity of a bag is its contents, never its file's name or format. See docs/formats.md.

namespace slideaug {

struct BagIdentity {
  // For resuming: changes with any bit of the features, views, coordinates or encoder name.
  std::string digest;
  // For duplicate and leakage checks, through BagIndex; never compare it with ==. It has no spaces,
  // and is an element of a denoiser's `training_bags`.
  std::string fingerprint;
  // The fingerprint that 0.3.0 stored: a hash of four rows. Only for matching its records.
  std::string v1_fingerprint;
  // The values of `v1_fingerprint` for copies of the bag in float16 and bfloat16.
  std::vector<std::string> rounded_v1_fingerprints;
};

// Reads the entire bag once, in blocks. To avoid a second read of features that are already in
// memory, first set `bag.features` to StoredArray::FromArray of them.
absl::StatusOr<BagIdentity> ComputeBagIdentity(const Bag& bag);

// Returns BagIdentity::digest alone, which is faster.
absl::StatusOr<std::string> ComputeBagDigest(const Bag& bag);

// Returns the default `Randomness::key`: DeriveBagKey of the features, which must be those that
// ReadBag returned. Reads the entire bag, unless this process has done so since the file changed.
absl::StatusOr<std::string> ComputeBagKey(const Bag& bag);

// Returns the default `Randomness::key` of 0.3.0, with which its results can be reproduced.
absl::StatusOr<std::string> ComputeV1BagKey(const Bag& bag);

// Finds copies of a bag, in any format and precision, among a list of fingerprints. A bag without
// rows is not a copy of anything.
class BagIndex {
 public:
  // `fingerprint` is BagIdentity::fingerprint, or an element of `training_bags` of any version.
  void Add(std::string_view fingerprint);

  // Returns the indices, in order of the Add calls, of all copies of `bag`.
  std::vector<int> FindCopies(const BagIdentity& bag) const;

 private:
  int fingerprint_count_ = 0;
  // Keyed by the bag's shape, or by the entire fingerprint if 0.3.0 wrote it.
  std::multimap<std::string, std::pair<int, std::string>, std::less<>> entries_;
};

}  // namespace slideaug
