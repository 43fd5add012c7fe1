#!/usr/bin/env bash
#SBATCH --job-name=slideaug --gpus=1 --cpus-per-task=8 --mem=16G --time=2-00:00:00
#
# Usage: sbatch docker/serve.sbatch MODELS SESSION
# Runs a server for the other jobs of a Slurm cluster, without root privileges. MODELS is the model
# directory. SESSION is a new directory for the connection flags and credentials; a client job runs:
#   xargs -a SESSION/flags slideaug-trainer mil bags --labels labels.csv --out run
# The SLIDEAUG environment variable overrides the command that starts slideaug.
set -euo pipefail
models_directory=$1
session_directory=$(realpath -m "$2")
host=${HOST:-$(hostname)}
port=${PORT:-$((20000 + ${SLURM_JOB_ID:-0} % 10000))}

# Other users share the network, so each server has its own certificate and token.
umask 077
mkdir -p "$session_directory"
openssl rand -hex 16 >"$session_directory/token"
openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -days 60 -subj /CN=slideaug \
  -addext subjectAltName=DNS:slideaug -keyout "$session_directory/key.pem" -out "$session_directory/cert.pem" 2>/dev/null
printf '"%s"\n' --server "$host:$port" --tls-ca "$session_directory/cert.pem" --tls-name slideaug \
  --token-file "$session_directory/token" --retry-for 600 >"$session_directory/flags"

# shellcheck disable=SC2086 # The command must be split into words.
exec ${SLIDEAUG:-apptainer run --nv slideaug.sif} serve --models "$models_directory" --listen "$host:$port" \
  --tls-cert "$session_directory/cert.pem" --tls-key "$session_directory/key.pem" --token-file "$session_directory/token"
