#!/bin/sh
# Installs a build, and links the C example to it in each way that docs/c-api.md gives.
# Usage: installed_library.sh CMAKE BUILD_FOLDER LIBDIR [COMPILER_FLAG...]
set -eux
cmake=$1 build=$2 libdir=$3
shift 3
here=$(cd "$(dirname "$0")" && pwd)
example=$here/../../examples/sparse_step.c
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"$cmake" --install "$build" --component library --prefix "$work/prefix"
export PKG_CONFIG_PATH="$work/prefix/$libdir/pkgconfig"
exported=$(nm --dynamic --defined-only --format=just-symbols "prefix/$libdir/liblatentia.so" | sort)
declared=$(grep -o 'latentia_[a-z_]*(' prefix/include/latentia/latentia.h | tr -d '(' | sort -u)
[ "$exported" = "$declared" ]
soname=$(objdump -p "prefix/$libdir/liblatentia.so" | awk '$1 == "SONAME" { print $2 }')
[ "$soname" = "liblatentia.so.$(pkg-config --modversion latentia | cut -d . -f 1,2)" ]

cc -std=c99 -pedantic -Wall -Wextra -Werror "$@" -c "$example" -o example.o $(pkg-config --cflags latentia)
cc "$@" example.o -o shared $(pkg-config --libs latentia)
LD_LIBRARY_PATH="prefix/$libdir" ./shared
cc "$@" example.o -o static $(pkg-config --static --libs latentia | sed 's/-llatentia/-l:liblatentia.a/')
./static

"$cmake" -S "$here" -B project -DCMAKE_PREFIX_PATH="$work/prefix" -DCMAKE_C_FLAGS="$*"
"$cmake" --build project
project/sparse_step
