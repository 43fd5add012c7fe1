// The flags of the commands that run, describe and measure a server.

#include "cli/flags/command_flags.h"
#include "cli/flags/shared_flags.h"
#include "client/command_line/common_flags.h"

namespace slideaug {
namespace {

void AddServerSecurityFlags(CLI::App& app, ServerOptions& server) {
  SecurityOptions& security = server.calls.security;
  CLI::Option* certificate_flag =
      app.add_option("--tls-cert", security.certificate_path,
                     "Enable TLS with the server certificate chain in this PEM file");
  CLI::Option* key_flag = app.add_option("--tls-key", security.private_key_path,
                                         "PEM file with the private key of --tls-cert");
  certificate_flag->needs(key_flag);
  key_flag->needs(certificate_flag);
  app.add_option(
         "--tls-client-ca", security.client_ca_path,
         "Require a client certificate signed by the certificate authority in this PEM file")
      ->needs(certificate_flag);
  AddTokenFlag(app, security.token);
  app.add_flag(
      "--insecure", server.insecure,
      "Allow addresses that other machines can reach, even without TLS and authentication");
  app.add_flag("--public-monitoring", server.public_monitoring,
               "Allow --metrics and --health, which have no TLS or authentication, on addresses "
               "that other machines can reach");
}

void AddServerLimitFlags(CLI::App& app, ServerOptions& server) {
  AddByteSizeFlag(app, "--buffer", server.engine.buffer_bytes,
                  "Maximum memory for the requests and results of all clients, at least 16MiB")
      ->default_str("1GiB")
      ->check(CLI::Range(int64_t{16} << 20, INT64_MAX).description(""));
  AddByteSizeFlag(app, "--shared-memory", server.shared_memory_bytes,
                  "Maximum memory to share with clients on this host, a quarter of it with each; "
                  "0 makes them send their data over gRPC")
      ->default_str("512MiB")
      ->check(CLI::NonNegativeNumber.description(""));
  AddByteSizeFlag(app, "--shared-gpu-memory", server.shared_gpu_memory_bytes,
                  "Maximum GPU memory to share with clients on this host by CUDA IPC, a quarter of "
                  "it with each; 0 disables CUDA IPC")
      ->default_str("1GiB")
      ->check(CLI::NonNegativeNumber.description(""));
  AddFlagWithDefault(
      app, "--max-streams", server.engine.max_session_count,
      "Maximum number of concurrent calls per device and model kind (denoiser, style model or "
      "encoder); further calls are rejected and retried by the client")
      ->check(CLI::PositiveNumber);
  AddFlagWithDefault(app, "--max-rate", server.calls.max_calls_per_second,
                     "Maximum number of calls per second, summed over all clients")
      ->check(CLI::PositiveNumber);
  AddDurationFlag(app, "--idle-timeout", server.calls.idle_timeout,
                  "Cancel a call whose client neither sends nor receives for this long");
  AddDurationFlag(app, "--batch-window", server.engine.batch_window,
                  "Maximum time that a partial batch waits for more input; default 0 on a CPU and "
                  "0.0002 on a GPU",
                  /*min_seconds=*/0);
  AddDurationFlag(app, "--batch-timeout", server.engine.batch_execution_timeout,
                  "Treat the device as hung, and exit, if one batch runs for this long");
  AddDurationFlag(app, "--connection-age", server.max_connection_age,
                  "Ask clients to reconnect after this long, so that they discover new server "
                  "replicas; calls in progress continue");
}

}  // namespace

void AddServeFlags(CLI::App& app, ServeArgs& args) {
  ServerOptions& server = args.server;
  app.add_option("--models", args.models_directory,
                 "Directory of .safetensors models; each is served under its file name without the "
                 "extension. The bundled style model is added if there is no other style model");
  app.add_option("--styles", server.engine.styles_path,
                 "Styles for requests that send none: a .styles bank, an image or a directory of "
                 "images; default: the bundled paintings");
  AddFlagWithDefault(app, "--listen", server.listen_address,
                     "Address to serve on, as HOST:PORT or unix:PATH; port 0 selects a free port");
  app.add_option("--metrics", server.metrics_address,
                 "Serve Prometheus metrics on this HOST:PORT; default: disabled");
  app.add_option(
      "--health", server.health_address,
      "Also serve gRPC health checks, without TLS, on this HOST:PORT; default: disabled");
  AddServerSecurityFlags(app, server);
  CLI::Option* encoder_flag =
      app.add_option("--encoder", args.encoder_names,
                     absl::StrCat("Tile encoder to serve for feature extraction; may be repeated: ",
                                  kEncoderSourceHelp));
  for (CLI::Option* flag : AddEncoderInputFlags(app, args.encoder_config))
    flag->needs(encoder_flag);
  app.add_option("--data-root", server.engine.data_root,
                 "Let clients request the bags and slides in this directory by path; requires a "
                 "token or --tls-client-ca. By default clients cannot access any file");
  AddEngineFlags(app, server.engine, args.gpu_memory_bytes);
  AddServerLimitFlags(app, server);
  AddDurationFlag(app, "--grace", args.grace_period,
                  "Time that calls in progress have to finish after SIGTERM or Ctrl-C",
                  /*min_seconds=*/0);
  using enum CallLog::Level;
  AddChoiceFlag(app, "--log", server.calls.log_level,
                {{"none", kNone}, {"errors", kErrors}, {"all", kAll}},
                "Which calls to log on standard error, as one JSON line each; default: errors");
}

void AddInspectFlags(CLI::App& app, InspectArgs& args) {
  app.add_option("subject", args.target,
                 "A bag, slide, image, model, checkpoint or style bank file or, with --server, the "
                 "name of one model");
  app.add_option("--server", args.server_address,
                 "Describe the models of the server at this address, HOST:PORT or unix:PATH");
  AddClientFlags(app, args.client);
  app.require_option(1, 0);
}

void AddBenchFlags(CLI::App& app, BenchArgs& args) {
  AddBackendFlags(app, args.backend,
                  "Denoiser or style model to measure: a .safetensors file or, with --server, the "
                  "name of a model on the server; default: a denoiser trained briefly on synthetic "
                  "data, or with --server the server's only model");
  AddFlagWithDefault(app, "--via", args.transport,
                     "Transport to the model in this process: gRPC over tcp, over a unix socket or "
                     "in memory, or direct calls to the engine without gRPC (denoisers only)")
      ->check(CLI::IsMember({"tcp", "unix", "memory", "engine"}))
      ->excludes("--server");
  AddFlagWithDefault(app, "--clients", args.client_count, "Number of concurrent clients")
      ->check(CLI::Range(1, 256));
  AddFlagWithDefault(app, "--connections", args.backend.client.connections,
                     "Number of connections per client")
      ->check(CLI::Range(1, 64));
  AddFlagWithDefault(app, "--seconds", args.duration_seconds,
                     "Total measurement time, in seconds, excluding the warm-up round")
      ->check(CLI::PositiveNumber);
  AddFlagWithDefault(app, "--rounds", args.round_count,
                     "Number of rounds into which --seconds is divided; the median is reported")
      ->check(CLI::Range(1, 1000));
  app.add_flag("--json", args.print_json, "Print the throughput of every round as JSON");
  AddFlagWithDefault(app, "--rows", args.row_count, "For a denoiser: number of rows per bag")
      ->check(CLI::PositiveNumber);
  AddFlagWithDefault(app, "--width", args.feature_width,
                     "Number of features per row, for the default synthetic denoiser")
      ->check(CLI::Range(1, 8192))
      ->excludes("--model", "--server");
  AddFlagWithDefault(app, "--dtype", args.dtype_name, "For a denoiser: data type of the features")
      ->check(CLI::IsMember({"float32", "float16", "bfloat16"}));
  AddFlagWithDefault(app, "--memory", args.memory_kind,
                     "For a denoiser: where the client keeps the bag; device is the first GPU")
      ->check(CLI::IsMember({"host", "device"}));
  AddDiffusionFlags(app, args.bag_options);
  AddFlagWithDefault(app, "--tiles", args.tile_count,
                     "For a style model or --view: number of tiles per call")
      ->check(CLI::PositiveNumber);
  AddFlagWithDefault(app, "--tile-size", args.tile_size,
                     "Side length of the synthetic tile, in pixels")
      ->check(CLI::Range(1, 4096));
  app.add_option("--image", args.image_path, "Image to send as the tile; default: a synthetic tile")
      ->excludes("--tile-size");
  app.add_option("--view", args.view_name,
                 "Measure this view (an image augmentation, such as hed) instead of a model")
      ->excludes("--model", "--width");
  AddContentSizeFlag(app, args.tile_options);
}

void AddDemoFlags(CLI::App& app, DemoArgs& args) {
  AddFlagWithDefault(app, "--out", args.output_directory,
                     "Output directory for the demo's bags, models, images and reports");
  app.add_option("--slide", args.slide_path,
                 "Slide whose tiles are stylised; default: a synthetic slide");
  CLI::Option* encoder_flag =
      app.add_option("--encoder", args.encoder_path,
                     "PyTorch state dict of an AdaIN encoder; default: the bundled style model");
  CLI::Option* decoder_flag = app.add_option("--decoder", args.decoder_path,
                                             "PyTorch state dict of the matching AdaIN decoder");
  encoder_flag->needs(decoder_flag);
  decoder_flag->needs(encoder_flag);
  AddOverwriteFlag(app, args.overwrite);
}

}  // namespace slideaug
