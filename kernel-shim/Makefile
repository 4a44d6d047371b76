# SPDX-License-Identifier: GPL-2.0
#
# Builds KVM's modules with the shim in them, outside the kernel's tree.
#
#   KSRC   the unpacked source of the target kernel; nothing in it is changed
#   KDIR   that kernel's headers or build tree
#   BUILD  where the work is done; the modules land in $(BUILD)/arch/x86/kvm

KDIR	?= /lib/modules/$(shell uname -r)/build
BUILD	?= $(CURDIR)/build

LINUX	 = $(shell sed -n 's/^VERSION = //p; s/^PATCHLEVEL = /./p' $(KSRC)/Makefile | tr -d '\n')
PATCH	 = patches/$(if $(filter 7.%,$(LINUX)),7.x,$(LINUX))/kvm-hooks.patch
KNOWN	:= 6.12 7.0 7.1 7.2 7.3
KVM	:= $(abspath $(BUILD))/arch/x86/kvm
SOURCES	:= $(wildcard src/*.h src/*/*.[ch])
UAPI	:= uapi/kvm_vpmu.h
OBJECTS	:= $(patsubst src/%.c,%.o,$(filter %.c,$(SOURCES)))
KBUILD	 = $(MAKE) -C $(KDIR) M=$(KVM)

.PHONY: modules guest known lint stage clean

modules: stage
	+$(KBUILD) modules

# The optional module for guests, in $(BUILD)/guest.  For this, KDIR is the guest's.
guest:
	mkdir -p $(BUILD)/guest
	cp guest/Kbuild guest/vpmu_guest.c $(UAPI) $(BUILD)/guest
	+$(MAKE) -C $(KDIR) M=$(abspath $(BUILD))/guest W=1 KCFLAGS=-Werror modules

# A patch that still fits a later series would prove nothing about what has changed around it.
known:
	@test -n "$(filter $(LINUX),$(KNOWN))" || \
		{ echo "error: the shim does not know Linux $(LINUX)" >&2; \
		  echo "  try: one of $(KNOWN), or a later release of the shim" >&2; exit 1; }

# Copies only what differs, so that Kbuild recompiles only that.  A new list of sources starts
# afresh, or a header that has been removed would still be found.
stage:
	@test -f "$(KSRC)/virt/kvm/kvm_main.c" || \
		{ echo "error: set KSRC to the unpacked source of the target kernel" >&2; exit 1; }
	@$(MAKE) -s known
	@set -e; mkdir -p $(BUILD); \
	{ head -n 5 $(KSRC)/Makefile; cat $(PATCH); echo $(sort $(SOURCES)); } > $(BUILD)/wanted; \
	if ! cmp -s $(BUILD)/wanted $(BUILD)/staged; then \
		rm -rf $(BUILD)/staged $(BUILD)/arch/x86/kvm $(BUILD)/virt/kvm; \
		tar -C $(KSRC) -cf - arch/x86/kvm virt/kvm | tar -C $(BUILD) -xf -; \
		patch -d $(BUILD) -p1 --batch --forward --fuzz=0 < $(PATCH) || \
			{ echo "error: the shim's patch does not fit this kernel's source" >&2; \
			  echo "  try: an earlier release of Linux $(LINUX), or a later release of the shim" >&2; exit 1; }; \
		cp $(BUILD)/wanted $(BUILD)/staged; \
	fi; \
	mkdir -p $(KVM)/common; \
	for file in $(SOURCES) $(UAPI); do \
		cmp -s $$file $(KVM)/$${file#*/} || cp $$file $(KVM)/$${file#*/}; \
	done

# Prints each pair of files of which the first uses the second.  tsort fails if they form a ring.
USES_OF_SYMBOLS = $$2 == "U" { users[$$3] = users[$$3] " " $$1 } $$3 ~ /^[BDRT]$$/ { file[$$4] = $$1 } \
	END { for (name in users) if (name in file) for (n = split(users[name], user, " "); n; n--) print user[n], file[name] }

# Only findings in the shim's own files count: the kernel's headers are not ours to fix.
lint: modules
	cd $(KVM) && rm -f $(OBJECTS)
	+$(KBUILD) W=1 KCFLAGS=-Werror C=1 $(OBJECTS) > $(BUILD)/lint.log 2>&1 || { cat $(BUILD)/lint.log; exit 1; }
	test "$$(grep -c '^  CHECK .*vpmu' $(BUILD)/lint.log)" = $(words $(OBJECTS))
	! grep -E '(compat|vpmu[a-z0-9_]*)\.[ch]:[0-9]+.*(warning|error)' $(BUILD)/lint.log
	cd $(KVM) && nm -A $(OBJECTS) | awk -F '[: ]+' '$(USES_OF_SYMBOLS)' | tsort > /dev/null
	$(KSRC)/scripts/checkpatch.pl --no-tree --strict --terse --show-types \
		--ignore MACRO_ARG_REUSE,MACRO_ARG_PRECEDENCE,COMPLEX_MACRO,TRAILING_SEMICOLON \
		--file $(SOURCES) $(UAPI) guest/vpmu_guest.c

clean:
	rm -rf $(BUILD)/arch $(BUILD)/virt $(BUILD)/guest $(BUILD)/wanted $(BUILD)/staged $(BUILD)/lint.log
