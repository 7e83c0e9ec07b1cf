# Laid over compose.yaml by `make up DEVICE=cuda`. The host needs NVIDIA's container toolkit.
services:
  kvkeep:
    build:
      args:
        TORCH_INDEX: https://download.pytorch.org/whl/cu130
    environment:
      KVKEEP_DEVICE: cuda
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]
