/* SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause */
/*
 * A Multiboot kernel. It prints its command line, then in hexadecimal: the loader's magic, the
 * address of that line, mem_upper, the keys 0x03, 0x05 and 0x11 of fw_cfg, and an unknown port.
 * It exits with the value 21.
 */
	.intel_syntax noprefix
	.set MAGIC, 0x1badb002
	.set FLAGS, 0x3
	.set CONSOLE, 0x3f8

	.text
	.long MAGIC, FLAGS, -(MAGIC + FLAGS)

	.globl _start
_start:
	mov esp, offset stack
	push eax
	mov esi, [ebx + 16]
	mov dx, CONSOLE
1:	lodsb
	test al, al
	jz 2f
	out dx, al
	jmp 1b

2:	pop eax
	call print
	mov eax, [ebx + 16]
	call print
	mov eax, [ebx + 8]
	call print
	.irp key, 0x03, 0x05, 0x11
	mov ax, \key
	call read_key
	call print
	.endr
	mov dx, 0x1234
	out dx, eax
	in eax, dx
	call print

	mov eax, 21
	out 0xf4, eax
	hlt

read_key:
	mov dx, 0x510
	out dx, ax
	inc edx
	.rept 4
	in al, dx
	ror eax, 8
	.endr
	ret

print:
	mov edi, eax
	mov dx, CONSOLE
	mov al, '\n'
	out dx, al
	.rept 8
	rol edi, 4
	mov eax, edi
	and eax, 0xf
	mov al, [digits + eax]
	out dx, al
	.endr
	ret

digits:	.ascii "0123456789abcdef"

	.bss
	.skip 256
stack:
