#!/bin/bash
# Fails if a relative link in a Markdown file leads to no file, or to no heading in it.
set -euo pipefail
cd "$(dirname "$0")/../.."

prose() { awk '/^ *```/ { fenced = !fenced; next } !fenced' "$1"; }

# As GitHub names them.
anchors() { prose "$1" | sed -nE '/^#+ /{ s/^#+ +//; s/[^[:alnum:] _-]//g; s/ /-/g; s/.*/\L&/p }'; }

failed=0
while IFS= read -r page; do
    while IFS= read -r link; do
        path=${link%%#*}
        target=$page
        [[ -z $path ]] || target=$(dirname "$page")/$path
        if [[ ! -e $target ]]; then
            echo "$page: $link: no such file" >&2
            failed=1
        elif [[ $link == *'#'* && $target == *.md ]] && ! grep -qxF -- "${link#*#}" <(anchors "$target"); then
            echo "$page: $link: no such heading" >&2
            failed=1
        fi
    done < <(prose "$page" | sed -E 's/\x60[^\x60]*\x60//g' | grep -oP '\]\(\K(?![a-z]+:)[^) ]+')
done < <(find . -name target -prune -o -name '*.md' -print)
exit "$failed"
