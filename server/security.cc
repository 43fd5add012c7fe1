#include "server/security.h"

#include <openssl/crypto.h>
#include <openssl/err.h>
#include <openssl/ssl.h>

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/ascii.h"

namespace slideaug {
namespace {

constexpr unsigned kReloadIntervalSeconds = 5;
constexpr size_t kMinTokenLength = 16;
constexpr size_t kMaxTokenLength = 1024;

// The error omits the token itself, which is a secret.
absl::Status ValidateToken(const std::string& token) {
  const bool is_printable = std::ranges::all_of(token, absl::ascii_isgraph);
  if (is_printable && token.size() >= kMinTokenLength && token.size() <= kMaxTokenLength)
    return absl::OkStatus();
  return MakeInvalidArgumentError("token must be ", kMinTokenLength, " to ", kMaxTokenLength,
                                  " printable ASCII characters without spaces; got ", token.size(),
                                  " characters", is_printable ? "" : ", some invalid",
                                  "; generate one with `openssl rand -hex 16`");
}

// Loads the PEM files into a temporary OpenSSL context, to report errors at startup instead of at
// the first handshake.
absl::Status ValidateTlsFiles(const SecurityOptions& options) {
  const std::unique_ptr<SSL_CTX, decltype(&SSL_CTX_free)> context(SSL_CTX_new(TLS_server_method()),
                                                                  SSL_CTX_free);
  const absl::Cleanup clear_error_queue = ERR_clear_error;
  // OpenSSL's default callback would block on a passphrase prompt.
  SSL_CTX_set_default_passwd_cb(context.get(), [](char*, int, int, void*) { return 0; });
  for (const Path& path :
       {options.certificate_path, options.private_key_path, options.client_ca_path}) {
    if (!path.empty()) {
      ABSL_RETURN_IF_ERROR(AnnotateStatus(path.string(), ValidateReadableFile(path)));
    }
  }
  const std::string certificate_path = options.certificate_path.string();
  if (SSL_CTX_use_certificate_chain_file(context.get(), certificate_path.c_str()) != 1)
    return MakeInvalidArgumentError(certificate_path, ": does not contain a PEM certificate");
  if (X509_cmp_current_time(X509_get0_notAfter(SSL_CTX_get0_certificate(context.get()))) < 0)
    return MakeInvalidArgumentError(certificate_path, ": the certificate has expired");
  const std::string key_path = options.private_key_path.string();
  if (SSL_CTX_use_PrivateKey_file(context.get(), key_path.c_str(), SSL_FILETYPE_PEM) != 1 ||
      SSL_CTX_check_private_key(context.get()) != 1) {
    return MakeInvalidArgumentError(
        key_path, ": must be the unencrypted PEM private key of the certificate in ",
        certificate_path);
  }
  const std::string ca_path = options.client_ca_path.string();
  if (!ca_path.empty() && SSL_CTX_load_verify_file(context.get(), ca_path.c_str()) != 1)
    return MakeInvalidArgumentError(ca_path, ": does not contain a PEM certificate");
  return absl::OkStatus();
}

}  // namespace

absl::Status ValidateSecurityOptions(const SecurityOptions& options) {
  if (!options.token.empty()) {
    ABSL_RETURN_IF_ERROR(ValidateToken(options.token));
  }
  if (options.HasTls()) return ValidateTlsFiles(options);
  if (options.private_key_path.empty() && options.client_ca_path.empty()) return absl::OkStatus();
  return MakeInvalidArgumentError(
      "a TLS private key or client CA requires a server certificate (--tls-cert)");
}

absl::StatusOr<std::shared_ptr<grpc::ServerCredentials>> CreateServerCredentials(
    const SecurityOptions& options) {
  if (!options.HasTls()) return grpc::InsecureServerCredentials();
  const auto provider = std::make_shared<grpc::experimental::FileWatcherCertificateProvider>(
      options.private_key_path, options.certificate_path, options.client_ca_path,
      kReloadIntervalSeconds);
  ABSL_ASSIGN_OR_RETURN(auto tls_options,
                        grpc::experimental::TlsServerCredentialsOptions::Create(provider));
  if (!options.client_ca_path.empty()) {
    tls_options.set_root_certificate_provider(provider);
    tls_options.set_cert_request_type(GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  }
  return grpc::experimental::TlsServerCredentials(tls_options);
}

absl::Status AuthenticateCall(const SecurityOptions& options,
                              const grpc::CallbackServerContext& context) {
  if (options.token.empty()) return absl::OkStatus();
  const auto entry = context.client_metadata().find("authorization");
  if (entry == context.client_metadata().end()) {
    return absl::UnauthenticatedError(
        "this server requires a token; provide it with --token-file or SLIDEAUG_TOKEN");
  }
  const grpc::string_ref actual = entry->second;
  const std::string expected = "Bearer " + options.token;
  // A constant-time comparison, so that response times do not leak the token.
  if (actual.size() == expected.size() &&
      CRYPTO_memcmp(actual.data(), expected.data(), expected.size()) == 0)
    return absl::OkStatus();
  return absl::UnauthenticatedError("the token is invalid");
}

}  // namespace slideaug
