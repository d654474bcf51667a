#!/bin/sh
# Runs nvcc and fails on findings that cost much speed. ptxas reports serialised wgmma as mere
# information, so no warning flag can do this.
output=$("$@" 2>&1)
status=$?
[ -z "$output" ] || printf '%s\n' "$output" >&2
if printf '%s' "$output" | grep -Eq 'Potential Performance Loss|[1-9][0-9]* bytes spill'; then
  echo "error: this kernel would be slow; -DLATENTIA_CHECK_PTXAS=OFF builds it anyway" >&2
  exit 1
fi
exit $status
