# Builds the workloads into $(OUT).

# Static, so that a guest needs nothing else; with frame pointers, so that `perf record -g` works.
CFLAGS := -O1 -static -fno-omit-frame-pointer -fanalyzer -Wall -Wextra -Werror

all: $(addprefix $(OUT)/,$(basename $(wildcard *.c *.sh)) $(wildcard *.conf *.lua))

$(OUT)/%: %.c workload.h
	$(CC) $(CFLAGS) $< -o $@

$(OUT)/%: %.sh
	install $< $@

$(OUT)/%: %
	install -m 644 $< $@
