#!/bin/sh
# Unpacks Debian's prometheus and promtool for tests/operations, once, and prints the folder that holds them:
#
#     PATH="$(scripts/prometheus-tools.sh):$PATH" .venv/bin/pytest tests/operations/test_prometheus.py
#
# Installing the package would start a server on every interface, and conda-forge's build has no promtool.
set -eu

prefix="${XDG_CACHE_HOME:-$HOME/.cache}/baton/tools/prometheus"

if [ ! -d "$prefix" ]; then
    # Newer releases have promtool in a package of its own.
    packages=$(apt-cache search --names-only '^(prometheus|promtool)$' 2>/dev/null | cut -d ' ' -f 1)
    if [ -z "$packages" ]; then
        echo "baton: apt knows no prometheus. Run apt-get update, or put prometheus and promtool on PATH" \
            "yourself." >&2
        exit 1
    fi
    mkdir -p "${prefix%/*}"
    work=$(mktemp -d "$prefix.XXXXXX")
    trap 'rm -rf "$work"' EXIT
    cd "$work"
    apt-get download -qq $packages >&2
    for package in *.deb; do
        dpkg-deb --extract "$package" root
    done
    # Another run may have been faster.
    mv -T root "$prefix" 2>/dev/null || [ -d "$prefix" ]
fi
echo "$prefix/usr/bin"
