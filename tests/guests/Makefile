# Builds the scenarios' programs and kernels into $(OUT).

WARNINGS := -Wall -Wextra -Werror
KERNEL_FLAGS := -O1 -ffreestanding -nostdlib -static -fno-pie -no-pie -mgeneral-regs-only \
	-mno-red-zone -fno-stack-protector -fcf-protection=none -fno-asynchronous-unwind-tables \
	-Wl,-Ttext-segment=0x1000000,--build-id=none,-z,noexecstack

all: $(addprefix $(OUT)/,$(notdir $(basename $(wildcard *.c *.sh kernels/*.[cS] snapshots/*.gz))))

$(OUT)/%: %.c ../../benches/guests/workload.h filter.h
	$(CC) -O1 -static $(WARNINGS) -I../../benches/guests -I../../kernel-shim/uapi $< -o $@

$(OUT)/%: %.sh
	install $< $@

$(OUT)/%: kernels/%.c
	$(CC) $(KERNEL_FLAGS) $(WARNINGS) $< -o $@

$(OUT)/%: kernels/%.S
	$(CC) -m32 -nostdlib -static -no-pie -Wl,-Ttext-segment=0x400000,--build-id=none,-z,noexecstack $< -o $@

$(OUT)/%: snapshots/%.gz
	gzip -dc $< > $@
