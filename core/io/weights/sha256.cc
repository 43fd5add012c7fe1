#include "core/io/weights/sha256.h"

#include <openssl/evp.h>

#include "absl/strings/escaping.h"

namespace slideaug {
namespace {

class Sha256Hasher {
 public:
  Sha256Hasher() { EVP_DigestInit(context_.get(), EVP_sha256()); }

  void Update(std::string_view bytes) {
    EVP_DigestUpdate(context_.get(), bytes.data(), bytes.size());
  }

  std::string Finish() {
    std::string digest(32, '\0');
    EVP_DigestFinal(context_.get(), reinterpret_cast<unsigned char*>(digest.data()), nullptr);
    return absl::BytesToHexString(digest);
  }

 private:
  std::unique_ptr<EVP_MD_CTX, decltype(&EVP_MD_CTX_free)> context_{EVP_MD_CTX_new(),
                                                                   EVP_MD_CTX_free};
};

}  // namespace

std::string ComputeSha256(std::string_view bytes) {
  Sha256Hasher hasher;
  hasher.Update(bytes);
  return hasher.Finish();
}

absl::StatusOr<std::string> ComputeSha256(const RandomAccessReader& input) {
  Sha256Hasher hasher;
  ABSL_RETURN_IF_ERROR(input.ForEachBlock(1, [&](std::string_view block) {
    hasher.Update(block);
    return absl::OkStatus();
  }));
  return hasher.Finish();
}

}  // namespace slideaug
