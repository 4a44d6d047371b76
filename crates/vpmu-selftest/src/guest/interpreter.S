/* SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause */
/*
 * A guest that carries out a list of operations. program.rs fills in the names in braces.
 *
 * The interpreter runs in ring 0 and the workloads in ring 3, so a counter of user events sees the
 * workloads alone. R15 points to this vCPU's mailbox, and R14 to the operation: four quadwords for
 * its kind, an MSR's number, a value in or out, and whether it faulted.
 */
	.pushsection .rodata.vpmu_selftest_guest, "a"
	.balign 16
	.globl vpmu_selftest_guest
	.hidden vpmu_selftest_guest
vpmu_selftest_guest:
	lea r14, [r15 + {PROGRAM}]
	sti
.Lfetch:
	mov eax, [r14]
	mov ecx, [r14 + 8]
	mov r12, [r14 + 16]
	cmp eax, {WRMSR}
	je .Lwrmsr
	cmp eax, {RDMSR}
	je .Lrdmsr
	cmp eax, {RDPMC}
	je .Lrdpmc
	lea rdx, [rip + .Lbranch_loop]
	cmp eax, {BRANCHES}
	je .Lenter_ring_3
	lea rdx, [rip + .Lcpuid_loop]
	cmp eax, {CPUIDS}
	je .Lenter_ring_3
	cmp eax, {SPIN}
	je .Lspin
	cmp eax, {HOLD}
	je .Lhold
	cmp eax, {REQUEST_REPLAY}
	je .Lrequest_replay
	cmp eax, {LEAVE}
	je .Lleave
	out {END_PORT}, al
	jmp vpmu_selftest_guest

.Lleave:
	out {LEAVE_PORT}, al
	jmp .Lnext
.Lwrmsr:
	mov eax, r12d
	mov rdx, r12
	shr rdx, 32
	wrmsr
	jmp .Lnext
.Lrdmsr:
	rdmsr
	jmp .Lstore_edx_eax
.Lrdpmc:
	rdpmc
.Lstore_edx_eax:
	mov [r14 + 16], eax
	mov [r14 + 20], edx
	jmp .Lnext
.Lrequest_replay:
	mov eax, ecx
	vmcall
	mov [r14 + 16], rax
	jmp .Lnext
.Lspin:
	dec r12
	jnz .Lspin
	jmp .Lnext
.Lhold:
	call .Lwait_for_release
.Lnext:
	add r14, 32
	jmp .Lfetch

/* With no PAUSE, which would exit. */
.Lwait_for_release:
	mov qword ptr [r15 + {HOLDING}], 1
1:	cmp qword ptr [r15 + {RELEASED}], 0
	je 1b
	ret

.Lenter_ring_3:
	mov r13, rsp
	push {USER_DATA}
	push 0
	pushfq
	push {USER_CODE}
	push rdx
	iretq

/* The workloads end with a HLT, which faults and so is not counted. */
.Lbranch_loop:
	dec r12
	jnz .Lbranch_loop
	hlt

.Lcpuid_loop:
	xor eax, eax
	cpuid
	jmp 1f
1:	xor eax, eax
	cpuid
	dec r12
	jnz .Lcpuid_loop
	hlt

	.org vpmu_selftest_guest + {GP_HANDLER}
	test byte ptr [rsp + 16], 3
	jnz 1f
	/* RDMSR, WRMSR and RDPMC are all two bytes long. */
	mov qword ptr [r14 + 24], 1
	add rsp, 8
	add qword ptr [rsp], 2
	iretq
1:	mov rsp, r13
	sti
	jmp .Lnext

	.org vpmu_selftest_guest + {NMI_HANDLER}
	call .Lserve_pmi
	iretq

	.org vpmu_selftest_guest + {INTERRUPT_HANDLER}
	call .Lserve_pmi
	push rax
	push rcx
	push rdx
	mov ecx, {EOI}
	xor eax, eax
	xor edx, edx
	wrmsr
	pop rdx
	pop rcx
	pop rax
	iretq

/* Counter 0 is wound back by a period from wherever it has skidded to, so no event goes unsampled. */
.Lserve_pmi:
	btr qword ptr [r15 + {STOP_BEFORE_SERVING}], 0
	jnc 1f
	out {END_PORT}, al
1:	push rax
	push rcx
	push rdx
	mov ecx, [r15 + {STATUS_MSR}]
	jrcxz .Ltest_top_bit
	rdmsr
	test al, 1
	jnz 1f
.Lunexplained:
	inc qword ptr [r15 + {UNEXPLAINED}]
	jmp 2f

/* Without a status, a counter that is no longer negative has overflowed. */
.Ltest_top_bit:
	rdpmc
	test dh, 0x80
	jnz .Lunexplained

1:	inc qword ptr [r15 + {SAMPLES}]
	xor ecx, ecx
	rdpmc
	sub eax, [r15 + {PERIOD}]
	sbb edx, 0
	movzx edx, dx
	mov ecx, [r15 + {COUNTER_MSR}]
	wrmsr
	mov ecx, [r15 + {RESET_MSR}]
	jrcxz 2f
	mov eax, 1
	xor edx, edx
	wrmsr

2:	mov ecx, {LVTPC}
	mov eax, [r15 + {REARM_WITH}]
	xor edx, edx
	test eax, eax
	jz 3f
	wrmsr
3:	cmp qword ptr [r15 + {HOLD_IN_HANDLER}], 0
	je 4f
	call .Lwait_for_release
4:	cmp qword ptr [r15 + {STOP_IN_HANDLER}], 0
	je 5f
	out {END_PORT}, al
5:	pop rdx
	pop rcx
	pop rax
	ret

	.org vpmu_selftest_guest + {CODE_SIZE}
	.popsection
