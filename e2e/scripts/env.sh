# shellcheck shell=bash
# Sourced by every script: the project's own tools, kubeconfig and container engine.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
export KUBERNETES_VERSION=1.34.3
export PATH=$root/target/dist:$root/.tools/bin:$PATH
export CLUSTER=evenkeel
# Never the caller's KUBECONFIG: these scripts drain and kill nodes.
export KUBECONFIG=$root/target/kubeconfig
unset HELM_KUBECONTEXT HELM_KUBEAPISERVER

say() { printf '\n==> %s\n' "$*" >&2; }
die() {
  printf 'error: %s\n' "$*" >&2
  exit 1
}
have() { command -v "$1" >/dev/null; }

# debian_install TOOL PACKAGE...: installs the packages unless TOOL is there.
debian_install() {
  local tool=$1 sudo=()
  shift
  have "$tool" && return
  have apt-get || die "$tool is missing and this system has no apt-get: install $tool, then run this again"
  ((EUID == 0)) || sudo=(sudo)
  say "Installing $tool"
  { "${sudo[@]}" apt-get update -qq && "${sudo[@]}" apt-get install -qq -y --no-install-recommends "$@"; } >/dev/null ||
    die "could not install $tool: install it, then run this again"
}

# Sets ENGINE to a running Docker, or else to podman.
pick_engine() {
  if [[ -z ${ENGINE:-} ]]; then
    if docker info >/dev/null 2>&1; then ENGINE=docker; else ENGINE=podman; fi
  fi
  [[ $ENGINE == docker ]] || debian_install podman podman netavark aardvark-dns runc iptables
  export ENGINE KIND_EXPERIMENTAL_PROVIDER=$ENGINE CONTAINERS_CONF=$root/e2e/containers.conf
}
