#!/bin/sh
# Installs RabbitMQ unless it is there: Debian's package, or else conda-forge's into the Python environment.
set -eu
prefix=.venv/rabbitmq

if PATH="$PATH:/usr/sbin:$prefix/bin" command -v rabbitmq-server >/dev/null; then
    exit 0
fi

conda=$(command -v micromamba || command -v mamba || command -v conda || true)
if command -v apt-get >/dev/null && { [ "$(id -u)" = 0 ] || [ -z "$conda" ]; }; then
    sudo=$([ "$(id -u)" = 0 ] || echo sudo)
    $sudo apt-get update -qq
    $sudo env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends rabbitmq-server
elif [ -n "$conda" ]; then
    "$conda" create -y -q -p "$PWD/$prefix" --override-channels -c conda-forge rabbitmq-server
else
    echo "Found neither apt-get nor micromamba. Install RabbitMQ 3.10 or later, and put rabbitmq-server on PATH." >&2
    exit 1
fi
