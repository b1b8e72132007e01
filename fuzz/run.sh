#!/bin/bash
# Fuzzes the parsers $2..., or all, for $1 seconds each, one to a core. Findings go to target/fuzz/findings.
set -euo pipefail
cd "$(dirname "$0")"
seconds=$1
shift
(($#)) || set -- yaml layers durations references challenges
out=$(cd .. && pwd)/target/fuzz
host=$(rustc --print host-tuple)

# The versions that ship.
cp ../Cargo.lock .
coverage=(level=3 inline-8bit-counters pc-table trace-compares)
RUSTFLAGS="--cfg fuzzing -Cpasses=sancov-module ${coverage[*]/#/-Cllvm-args=-sanitizer-coverage-}" \
    cargo build --target "$host" --target-dir "$out"

cd "$out"
mkdir -p findings corpus/{yaml,durations,references,challenges,layers}
cp ../../examples/*.yaml corpus/yaml
printf '{a: &x [1, "b\\n", yes], <<: {c: *x}, d: !t 0644}' >corpus/yaml/flow
printf '1h2.5m3µs' >corpus/durations/seed
printf '[::1]:5000/a/b_c:v1@sha256:%064d' 0 >corpus/references/seed
printf 'Bearer realm="https://a/b",service=c, scope="d,e"' >corpus/challenges/seed
printf 'fa/b\nsa/c>b\n\nha/b>c\nfc\nfa/.wh.d\nda\n' >corpus/layers/entries
tar -C ../../examples -cf corpus/layers/plain --transform='s|.*|a/b|' --blocking-factor=1 policy.yaml
gzip -c corpus/layers/plain >corpus/layers/gzip
zstd -qc corpus/layers/plain >corpus/layers/zstd
printf 'fa/.wh.b\nda\n\nfa/.wh..wh..opq\nfa/b>1\n\nf.wh.a\n\nfa/b>2\n' >corpus/layers/whiteouts

status=0
printf '%s\n' "$@" | xargs -P "$(nproc)" -I@ sh -c "PARSER=@ $host/debug/fuzz corpus/@ -max_total_time=$((seconds)) \
    -max_len=4096 -timeout=20 -artifact_prefix=findings/@- >@.log 2>&1" || status=1
for parser; do
    echo "$parser: $(grep -E -A2 '^Done|panicked|^SUMMARY' "$parser.log")"
done
exit $status
