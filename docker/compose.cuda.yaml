services:
  slideaug:
    image: slideaug:cuda
    build:
      args: {PRESET: cuda}
    # --device=cuda makes a missing GPU an error instead of a fallback to the CPU.
    command: [serve, --models=/models, "--listen=0.0.0.0:50051", "--metrics=0.0.0.0:9464", --insecure, --device=cuda]
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 1, capabilities: [gpu]}]
