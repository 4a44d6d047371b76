/* SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause */
/* The guest: a harness that logs every taken branch, and the function under test. */

	.set SELECTOR, 0x186
	.set LBR_SELECT, 0x1c8
	.set LBR_TOP, 0x1c9
	.set DEBUGCTL, 0x1d9
	.set GLOBAL_CTRL, 0x38f
	.set STATUS_RESET, 0x390
	.set COUNTER, 0xc1
	.set LBR_FROM, 0x680
	.set LBR_TO, 0x6c0
	.set APIC_SPURIOUS, 0x80f
	.set LVTPC, 0x834

	/* Near taken branches in ring 0, with a PMI. */
	.set TAKEN_BRANCHES, 0x5220c4
	/* Half of the stack. The other half is for the branches that the PMI skids over. */
	.set PERIOD, 16
	/* Values of LBR_SELECT. Leaving out far branches hides the way into and out of the handler. */
	.set NEAR_BRANCHES, 0x100
	.set NO_BRANCHES, 0x3

	.macro write_msr number, value
	mov ecx, \number
	mov eax, \value
	xor edx, edx
	wrmsr
	.endm

	/* A label that the host can name. */
	.macro site name
	.globl guest_\name
	.hidden guest_\name
guest_\name:
	.endm

	.pushsection .rodata.guest, "a"
	site start
	write_msr APIC_SPURIOUS, 0x1ff
	write_msr LBR_SELECT, NO_BRANCHES
	write_msr DEBUGCTL, 1
	write_msr GLOBAL_CTRL, 0
	write_msr SELECTOR, TAKEN_BRANCHES
1:	call .Larm
	mov edi, {INPUT}
	write_msr GLOBAL_CTRL, 1
	write_msr LBR_SELECT, NEAR_BRANCHES
	site harness
	call guest_parse
	site done
	write_msr LBR_SELECT, NO_BRANCHES
	write_msr GLOBAL_CTRL, 0
	call .Ldrain
	out {END_PORT}, al
	jmp 1b

/*
 * A freeze on PMI would lose the branches of the skid, so the handler pauses recording itself, and
 * takes no branch until it has. None of these registers traps but LVTPC.
 */
	site nmi
	push rax
	push rcx
	push rdx
	push rbx
	mov ecx, LBR_SELECT
	rdmsr
	mov ebx, eax
	write_msr LBR_SELECT, NO_BRANCHES
	write_msr GLOBAL_CTRL, 0
	call .Larm
	/* The PMI may have skidded past the end of the run. */
	cmp ebx, NEAR_BRANCHES
	jne 1f
	call .Ldrain
	write_msr GLOBAL_CTRL, 1
	write_msr LBR_SELECT, NEAR_BRANCHES
1:	pop rbx
	pop rdx
	pop rcx
	pop rax
	iretq

.Larm:
	write_msr COUNTER, -PERIOD
	write_msr STATUS_RESET, 1
	write_msr LVTPC, 0x400
	ret

/* Appends the new records to the log, which begins with its length, and rewinds the stack. */
.Ldrain:
	push rsi
	push rdi
	mov ecx, LBR_TOP
	rdmsr
	mov esi, eax
	xor ebx, ebx
1:	cmp ebx, esi
	je 2f
	inc ebx
	inc dword ptr [{LOG}]
	mov edi, [{LOG}]
	lea ecx, [rbx + LBR_FROM]
	rdmsr
	mov [{LOG} + 8 * rdi], eax
	lea ecx, [rbx + LBR_TO]
	rdmsr
	mov [{LOG} + 8 * rdi + 4], eax
	jmp 1b
2:	write_msr LBR_TOP, 0
	pop rdi
	pop rsi
	ret

/* The function under test knows nothing of the above. It sums its input, and looks for a word. */
	site parse
	xor ecx, ecx
	site sum
	add dl, [rdi + rcx]
	inc ecx
	cmp ecx, {INPUT_SIZE}
	site sum_again
	jb guest_sum
	cmp byte ptr [rdi], 'F'
	site not_f
	jne guest_leave
	cmp byte ptr [rdi + 1], 'U'
	site not_u
	jne guest_leave
	cmp byte ptr [rdi + 2], 'Z'
	site not_z
	jne guest_leave
	lea rax, [rip + guest_bug]
	site call_bug
	call rax
	site leave
	ret
	site bug
	ret

	.org guest_start + {CODE_SIZE}
	.popsection
