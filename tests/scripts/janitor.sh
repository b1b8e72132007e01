#!/bin/sh
# Removes a testbed's scratch directory $1 and its cgroup $2 once standard input closes, which it does however the
# testbed's process ends.
cat >/dev/null
tries=300
while [ -d "$2" ] && [ "$tries" -gt 0 ]; do
    [ -e "$2/cgroup.kill" ] && echo 1 >"$2/cgroup.kill"
    find "$2" -depth -type d -exec rmdir {} + 2>/dev/null || sleep 0.1
    tries=$((tries - 1))
done
# A program that is still dying may write one last file.
rm -rf --one-file-system "$1" 2>/dev/null || { sleep 1 && rm -rf --one-file-system "$1"; }
