// QEMU starts a vCPU at the reset vector. This takes it to the state that `boot::entry` gives one of
// KVM's. The ROM is also seen at 0xF0000, and the code is at its start.

.pushsection .rodata.qemu_firmware, "a"
.globl qemu_firmware
.hidden qemu_firmware
qemu_firmware:
.code16
	lgdtl %cs:.Lgdt_pointer - qemu_firmware
	// With no IDT an early fault is a triple fault, which is reported, and not a wild jump.
	lidtl %cs:.Lno_idt - qemu_firmware
	mov ${CR4}, %eax
	mov %eax, %cr4
	mov ${PAGE_TABLES}, %eax
	mov %eax, %cr3
	xor %edx, %edx
	mov ${IA32_MTRR_DEF_TYPE}, %ecx
	mov ${MTRRS_ENABLED_AS_WRITE_BACK}, %eax
	wrmsr
	mov ${IA32_EFER}, %ecx
	mov ${EFER_LONG_MODE_ENABLED}, %eax
	wrmsr
	mov ${CR0}, %eax
	mov %eax, %cr0
	ljmpl ${CODE_SELECTOR}, ${BASE} + .Llong_mode - qemu_firmware
.code64
.Llong_mode:
	mov ${DATA_SELECTOR}, %eax
	.irp segment, ds, es, fs, gs, ss
	mov %eax, %\segment
	.endr
	mov ${STACK}, %esp
	mov ${ZERO_PAGE}, %esi
	jmp *.Lentry(%rip)
.Lgdt_pointer:
	.word {GDT_LIMIT}
	.long {GDT}
.Lno_idt:
	.zero 6
	.org qemu_firmware + {CODE_SIZE}
// The VMM puts the kernel's entry point here.
.Lentry:
.popsection
