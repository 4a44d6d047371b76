/*
 * libipt as a filter, for the tests and the benchmark to compare with.
 *
 *   encode                       lines of "NAME A B" to a trace
 *   packets                      a trace to lines of "OFFSET NAME A B"
 *   times PERIOD NUM DEN RATIO   a trace to a line of "CR3 NON_ROOT TSC" for each PIP
 *   bench ROUNDS                 a trace to "NANOSECONDS PACKETS", in CPU time
 */
#include <intel-pt.h>
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>
#include <time.h>

static uint8_t trace[16 << 20];
static struct pt_config config;

static const char *const names[] = {
	[ppt_pad] = "PAD", [ppt_psb] = "PSB", [ppt_psbend] = "PSBEND", [ppt_fup] = "FUP",
	[ppt_tip] = "TIP", [ppt_tip_pge] = "TIP.PGE", [ppt_tip_pgd] = "TIP.PGD",
	[ppt_tnt_8] = "TNT", [ppt_tnt_64] = "TNT", [ppt_mode] = "MODE", [ppt_pip] = "PIP",
	[ppt_vmcs] = "VMCS", [ppt_cbr] = "CBR", [ppt_tsc] = "TSC", [ppt_tma] = "TMA",
	[ppt_mtc] = "MTC", [ppt_cyc] = "CYC", [ppt_stop] = "TRACESTOP", [ppt_ovf] = "OVF",
	[ppt_mnt] = "MNT", [ppt_exstop] = "EXSTOP", [ppt_mwait] = "MWAIT", [ppt_pwre] = "PWRE",
	[ppt_pwrx] = "PWRX", [ppt_ptw] = "PTW",
};

static int check(int status)
{
	if (status < 0) {
		fprintf(stderr, "libipt: %s\n", pt_errstr(pt_errcode(status)));
		exit(1);
	}
	return status;
}

static enum pt_packet_type type_named(const char *name)
{
	for (size_t type = 0; type < sizeof(names) / sizeof(*names); type++)
		if (names[type] && !strcmp(names[type], name))
			return type;
	return ppt_invalid;
}

static void encode(void)
{
	struct pt_encoder *encoder = pt_alloc_encoder(&config);
	uint64_t a, b, size;
	char name[16];

	while (scanf("%15s %" SCNu64 " %" SCNu64, name, &a, &b) == 3) {
		struct pt_packet p;

		memset(&p, 0, sizeof(p));
		switch (p.type = type_named(name)) {
		case ppt_fup: case ppt_tip: case ppt_tip_pge: case ppt_tip_pgd:
			p.payload.ip = (struct pt_packet_ip){ .ip = a, .ipc = b };
			break;
		case ppt_tnt_8:
			p.type = b > 6 ? ppt_tnt_64 : ppt_tnt_8;
			p.payload.tnt = (struct pt_packet_tnt){ .payload = a, .bit_size = b };
			break;
		case ppt_pip: p.payload.pip = (struct pt_packet_pip){ a, b }; break;
		case ppt_tma: p.payload.tma = (struct pt_packet_tma){ a, b }; break;
		case ppt_ptw: p.payload.ptw = (struct pt_packet_ptw){ a, b & 1, b >> 1 }; break;
		case ppt_mwait: p.payload.mwait = (struct pt_packet_mwait){ a, b }; break;
		case ppt_mode: p.payload.mode.leaf = a ? pt_mol_tsx : pt_mol_exec; break;
		case ppt_vmcs: p.payload.vmcs.base = a; break;
		case ppt_cbr: p.payload.cbr.ratio = a; break;
		case ppt_tsc: p.payload.tsc.tsc = a; break;
		case ppt_mtc: p.payload.mtc.ctc = a; break;
		case ppt_cyc: p.payload.cyc.value = a; break;
		case ppt_mnt: p.payload.mnt.payload = a; break;
		case ppt_exstop: p.payload.exstop.ip = a; break;
		default: break;
		}
		check(pt_enc_next(encoder, &p));
	}
	check(pt_enc_get_offset(encoder, &size));
	fwrite(trace, 1, size, stdout);
}

static void print_packet(uint64_t offset, const struct pt_packet *p)
{
	uint64_t a = 0, b = 0;

	switch (p->type) {
	case ppt_pip: a = p->payload.pip.cr3; b = p->payload.pip.nr; break;
	case ppt_tma: a = p->payload.tma.ctc; b = p->payload.tma.fc; break;
	case ppt_vmcs: a = p->payload.vmcs.base; break;
	case ppt_cbr: a = p->payload.cbr.ratio; break;
	case ppt_tsc: a = p->payload.tsc.tsc; break;
	case ppt_mtc: a = p->payload.mtc.ctc; break;
	case ppt_cyc: a = p->payload.cyc.value; break;
	default: break;
	}
	printf("%" PRIu64 " %s %" PRIu64 " %" PRIu64 "\n", offset, names[p->type], a, b);
}

static uint64_t decode(int print)
{
	struct pt_packet_decoder *decoder = pt_pkt_alloc_decoder(&config);
	uint64_t offset, count = 0;
	struct pt_packet packet;
	int status;

	check(pt_pkt_sync_forward(decoder));
	check(pt_pkt_get_offset(decoder, &offset));
	for (; (status = pt_pkt_next(decoder, &packet, sizeof(packet))) >= 0; count++) {
		if (print) {
			print_packet(offset, &packet);
			offset += packet.size;
		}
	}
	if (status != -pte_eos)
		check(status);
	pt_pkt_free_decoder(decoder);
	return count;
}

static void times(void)
{
	struct pt_query_decoder *decoder = pt_qry_alloc_decoder(&config);
	struct pt_event event;
	uint64_t ip;
	int taken, status = pt_qry_sync_forward(decoder, &ip);

	while (status != -pte_eos) {
		if (!(check(status) & pts_event_pending)) {
			/* With no binary to say which branch is next, ask for one kind and then the other. */
			status = pt_qry_cond_branch(decoder, &taken);
			if (status == -pte_bad_query)
				status = pt_qry_indirect_branch(decoder, &ip);
			continue;
		}
		status = pt_qry_event(decoder, &event, sizeof(event));
		/* The two variants start alike. */
		if (status >= 0 && (event.type == ptev_paging || event.type == ptev_async_paging))
			printf("%" PRIu64 " %d %" PRIu64 "\n", event.variant.paging.cr3,
			       event.variant.paging.non_root, event.tsc);
	}
}

static uint64_t cpu_time(void)
{
	struct timespec now;

	clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
	return now.tv_sec * UINT64_C(1000000000) + now.tv_nsec;
}

static void bench(uint64_t rounds)
{
	uint64_t packets = decode(0), start = cpu_time();

	while (rounds--)
		decode(0);
	printf("%" PRIu64 " %" PRIu64 "\n", cpu_time() - start, packets);
}

int main(int argc, char **argv)
{
	pt_config_init(&config);
	config.begin = trace;
	config.end = trace + sizeof(trace);
	if (argc == 2 && !strcmp(argv[1], "encode")) {
		encode();
		return 0;
	}

	config.end = trace + fread(trace, 1, sizeof(trace), stdin);
	if (argc == 2 && !strcmp(argv[1], "packets")) {
		decode(1);
	} else if (argc == 6 && !strcmp(argv[1], "times")) {
		config.mtc_freq = atoi(argv[2]);
		config.cpuid_0x15_ebx = atoi(argv[3]);
		config.cpuid_0x15_eax = atoi(argv[4]);
		config.nom_freq = atoi(argv[5]);
		times();
	} else if (argc == 3 && !strcmp(argv[1], "bench")) {
		bench(strtoull(argv[2], NULL, 10));
	} else {
		check(-pte_invalid);
	}
	return 0;
}
