#!/bin/sh
# Deploy a new release with no downtime, and go back if it does not start.
#
#   aiocluster run app:app --chdir /srv/shop/current     # the running service
#   sh deploy.sh ./build /srv/shop
set -eu
source=$1
root=$(cd "$2" && pwd)

switch_to() {
    ln -s "$1" "$root/next"
    mv -T "$root/next" "$root/current" # A rename, so that the link is never missing.
}

previous=$(readlink "$root/current")
release=$(mktemp -d "$root/releases/$(date +%Y%m%d-%H%M%S)-XXX")
cp -a "$source/." "$release"
switch_to "$release"

# It exits 0 only when the new code is serving. If not, the old code never stopped.
if ! (cd "$root/current" && aiocluster reload); then
    switch_to "$previous"
    exit 1
fi
