# SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
# Programs of each kind that a report must name. CC1PLUS is the folder of GCC's C++ compiler.
CFLAGS := -D_GNU_SOURCE -O2 -g -Wall -Wextra -Werror -fno-optimize-sibling-calls -Wl,--build-id
FRAMES := -fno-omit-frame-pointer -mno-omit-leaf-frame-pointer
# The lab keeps Debian's C library here, for perf.
DYNAMIC := -Wl,--dynamic-linker=/usr/lib/lab/ld-linux-x86-64.so.2,-rpath='/usr/lib/lab:$$ORIGIN'

all: $(addprefix $(OUT)/,in_c no_frames debug_link build_id uses_library in_cpp in_rust jit)

$(OUT)/in_c: calls.c
	gcc $(CFLAGS) $(FRAMES) -static $< -o $@

$(OUT)/no_frames: calls.c
	gcc $(CFLAGS) -fomit-frame-pointer $(DYNAMIC) $< -o $@

$(OUT)/debug_link: calls.c
	gcc $(CFLAGS) $(FRAMES) $(DYNAMIC) $< -o $@
	objcopy --only-keep-debug --compress-debug-sections $@ $@.symbols
	objcopy --strip-all --add-gnu-debuglink=$@.symbols $@

$(OUT)/build_id: calls.c
	gcc $(CFLAGS) $(FRAMES) $(DYNAMIC) -Wl,--build-id=0x0123456789012345678901234567890123456789 $< -o $@
	objcopy --only-keep-debug $@ $@.symbols
	strip $@

$(OUT)/uses_library: uses_library.c library.c
	gcc $(CFLAGS) -shared -fPIC -s library.c -o $(OUT)/libstripped.so
	gcc $(CFLAGS) $(DYNAMIC) $< -L$(OUT) -lstripped -o $@

$(OUT)/in_cpp: templates.cc
	gcc -B$(CC1PLUS) $(CFLAGS) $(FRAMES) -fno-exceptions -static $< -o $@

$(OUT)/in_rust: traits.rs
	$(RUSTC) -O -g -D warnings -C linker=gcc -C force-frame-pointers -C target-feature=+crt-static $< -o $@

$(OUT)/jit: jit.c
	gcc $(CFLAGS) -static $< -o $@
