# shellcheck shell=bash
# Sourced by the other scripts. `require_programs PROGRAM...` installs missing programs, or prints what to install.

# Debian keeps nginx out of a non-root user's PATH, and rustup's directory is not in every shell's PATH.
export PATH="$PATH:/usr/sbin:/sbin:${CARGO_HOME:-$HOME/.cargo}/bin"
# Programs from conda-forge, which are installed only if the PATH has no suitable version.
conda_root=${XDG_CACHE_HOME:-$HOME/.cache}/cachewarden
export PATH="$conda_root/programs/bin:$conda_root/helm/bin:$PATH"

# The package that provides each program. `-` means no package.
print_package_table() {
    cat <<'TABLE'
program                    apt-get                    dnf                  brew
cc                         build-essential            gcc                  -
c++                        build-essential            gcc-c++              -
redis-server               redis-server               valkey-compat-redis  redis
redis-cli                  redis-tools                valkey-compat-redis  redis
prometheus                 prometheus                 prometheus           prometheus
promtool                   prometheus                 prometheus           prometheus
prometheus-alertmanager    prometheus-alertmanager    -                    -
prometheus-redis-exporter  prometheus-redis-exporter  -                    -
nginx                      nginx                      nginx                nginx
haproxy                    haproxy                    haproxy              haproxy
caddy                      caddy                      caddy                caddy
traefik                    -                          -                    traefik
helm                       -                          helm                 helm
unshare                    util-linux                 util-linux           -
nsenter                    util-linux                 util-linux           -
ip                         iproute2                   iproute              -
curl                       curl                       curl                 curl
aiosmtpd                   python3-aiosmtpd           python3-aiosmtpd     -
python3                    python3                    python3              python
chromium                   chromium                   -                    -
chromedriver               chromium-driver            chromedriver         -
faketime                   faketime                   libfaketime          -
git                        git                        git                  git
shellcheck                 shellcheck                 ShellCheck           shellcheck
npm                        npm                        npm                  node
venv                       python3-venv               python3              python
dpkg-shlibdeps             dpkg-dev                   -                    -
TABLE
}

is_installed() {
    case $1 in
        aiosmtpd) /usr/bin/python3 -c 'import aiosmtpd' ;;
        venv) python3 -c 'import ensurepip' ;;
        traefik) traefik version | awk '/^Version:/ { split($2, v, "."); found = v[1] * 100 + v[2] >= 307 } END { exit !found }' ;;
        *) command -v "$1" ;;
    esac >/dev/null 2>&1
}

list_missing_programs() {
    local program
    for program; do is_installed "$program" || echo "$program"; done
}

# Prints the packages of package manager $1 that provide the programs in the remaining arguments.
list_packages() {
    print_package_table | awk -v manager="$1" -v programs=" ${*:2} " '
        NR == 1 { for (i = 2; i <= NF; i++) if ($i == manager) column = i }
        index(programs, " " $1 " ") && $column != "-" && !seen[$column]++ { print $column }'
}

run_as_root() {
    if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# Debian starts a server as it installs it, and again at every boot. The tests start their own, so prevent both.
apt_install() (
    local policy=/usr/sbin/policy-rc.d package units new_packages=()
    for package; do dpkg -s "$package" 2>/dev/null | grep -q 'ok installed' || new_packages+=("$package"); done
    if [[ ! -e $policy ]]; then
        trap 'run_as_root rm -f /usr/sbin/policy-rc.d' EXIT
        printf '#!/bin/sh\nexit 101\n' | run_as_root tee $policy >/dev/null && run_as_root chmod 755 $policy || exit
    fi
    # One unreachable source fails the update, though the other sources may provide every required package.
    run_as_root apt-get update -qq
    run_as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@" || exit
    if [[ -d /run/systemd/system ]]; then
        for package in "${new_packages[@]}"; do
            units=$(systemctl list-unit-files --no-legend --state=enabled "$package.service")
            [[ -z $units ]] || run_as_root systemctl disable --quiet "$package.service"
        done
    fi
)

# Installs conda-forge's package $1, which Debian lacks, in the environment $2. Creating an environment replaces it.
install_from_conda() {
    local manager
    for manager in micromamba mamba conda; do
        is_installed "$manager" || continue
        echo "Installing $1 with $manager in $conda_root/$2" >&2
        "$manager" create --yes --quiet --prefix "$conda_root/$2" --override-channels --channel conda-forge "$1" >&2 && break
    done
    hash -r
}

# shellcheck disable=SC2046,SC2086 # Names of programs and packages are single words.
require_programs() {
    is_installed cargo || { echo "Install Rust first: https://rustup.rs" >&2; exit 1; }
    local missing_programs manager packages
    missing_programs=$(list_missing_programs "$@" | xargs)
    [[ -n $missing_programs ]] || return 0
    for manager in apt-get dnf brew ''; do is_installed "$manager" && break; done
    packages=${manager:+$(list_packages "$manager" $missing_programs | xargs)}
    if [[ -n $packages ]] && { ((EUID == 0)) || [[ $manager == brew ]] || is_installed sudo; }; then
        echo "Missing: $missing_programs. Installing with $manager: $packages" >&2
        case $manager in
            apt-get) apt_install $packages ;;
            dnf) run_as_root dnf install -y $packages ;;
            brew) brew install $packages ;;
        esac >&2 || true
    fi
    [[ " $missing_programs " != *" traefik "* ]] || is_installed traefik || install_from_conda 'traefik>=3.7' programs
    [[ " $missing_programs " != *" helm "* ]] || is_installed helm || install_from_conda kubernetes-helm helm
    missing_programs=$(list_missing_programs "$@" | xargs)
    [[ -n $missing_programs ]] || return 0
    echo "Put these on the PATH and run this again: $missing_programs" >&2
    packages=$(list_packages apt-get $missing_programs | xargs)
    [[ -z $packages ]] || echo "On Debian, as root: apt-get install $packages" >&2
    if [[ " $missing_programs " == *" traefik "* || " $missing_programs " == *" helm "* ]]; then
        echo "For traefik (3.7 or later) and helm, use their release binaries; or install micromamba, and this script installs them." >&2
    fi
    exit 1
}
