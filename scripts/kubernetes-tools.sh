#!/bin/sh
# Installs what tests/kubernetes runs, once, and prints the folder that holds it:
#
#     PATH="$(scripts/kubernetes-tools.sh):$PATH" .venv/bin/pytest tests/kubernetes
set -eu

helm=4.2.0
etcd=3.4.16
kubernetes=1.34.3
prefix="${XDG_CACHE_HOME:-$HOME/.cache}/baton/tools/helm-$helm-etcd-$etcd-kubernetes-$kubernetes"

if [ ! -f "$prefix/installed" ]; then
    if ! command -v micromamba >/dev/null; then
        echo "baton: micromamba is not on PATH. Install it, or put helm, etcd, kube-apiserver and kubectl" \
            "on PATH yourself." >&2
        exit 1
    fi
    mkdir -p "${prefix%/*}"
    exec 9>"$prefix.lock"
    flock 9
    if [ ! -f "$prefix/installed" ]; then
        rm -rf "$prefix"
        micromamba create --yes --quiet --prefix "$prefix" --override-channels --channel conda-forge \
            "kubernetes-helm==$helm" "etcd==$etcd" \
            "kubernetes-server==$kubernetes" "kubernetes-client==$kubernetes" >&2
        touch "$prefix/installed"
    fi
fi
echo "$prefix/bin"
