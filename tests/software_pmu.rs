//! The software PMU, which counts in bulk, against the lab's model, which counts each instruction.

use fastrand::Rng;
use lab_pmu::model::{self, Shape, Tick};
use tcg_plugin::pmu::{Events, Pmu, Register, Ring};

const COUNTERS: [u32; 11] = [0xc1, 0xc2, 0xc3, 0xc4, 0xc5, 0xc6, 0xc7, 0xc8, 0x309, 0x30a, 0x30b];
const STATUS: u32 = 0x38e;

/// A write that both PMUs accept.
fn random_write(random: &mut Rng) -> (u32, u64) {
    let counter_bits = random.u64(..) & 0x7_0000_00ff;
    match random.u8(..6) {
        0 | 1 => (COUNTERS[random.usize(..COUNTERS.len())], (1 << 48) - random.u64(1..200)),
        2 => {
            let event = [0x3c, 0x13c, 0xc0, 0xc4][random.usize(..4)];
            (0x186 + random.u32(..8), event | random.u64(..) & 0x53_0000)
        }
        3 => (0x38d, random.u64(..) & 0xbbb),
        4 => (0x38f, counter_bits),
        _ => (0x390, counter_bits),
    }
}

#[test]
fn counts_and_overflows_agree_and_no_pmi_comes_within_the_budget() {
    let mut pmis = 0;
    for seed in 0..200 {
        let (mut random, mut ours) = (Rng::with_seed(seed), Pmu::default());
        let mut labs = model::Pmu::new(Shape::ICELAKE, 0);
        for _ in 0..100 {
            let (msr, value) = random_write(&mut random);
            ours.write(Register::from_msr(msr).unwrap(), value);
            labs.write(model::Register::from_msr(msr).unwrap(), value).unwrap();

            let (mut events, mut is_due) = ([Events::default(); 2], false);
            let budgets = Ring::BOTH.map(|ring| ours.budget(ring).min(50));
            while (0..2).all(|ring| events[ring].instructions < budgets[ring]) {
                assert!(!is_due, "seed {seed}");
                let (user, branch) = (random.bool(), random.bool());
                let of_ring = &mut events[if user { Ring::User } else { Ring::Kernel } as usize];
                of_ring.instructions += 1;
                of_ring.branches += u64::from(branch);
                is_due = labs.tick(&Tick { user, branch, retired: true, ..Tick::default() });
            }
            let interrupts = Ring::BOTH.map(|ring| ours.advance(ring, events[ring as usize]));
            assert_eq!(interrupts.contains(&true), is_due, "seed {seed}");
            pmis += u32::from(is_due);
            for msr in COUNTERS.into_iter().chain([STATUS]) {
                let expected = labs.read(model::Register::from_msr(msr).unwrap());
                assert_eq!(
                    Ok(ours.read(Register::from_msr(msr).unwrap())),
                    expected,
                    "seed {seed}"
                );
            }
        }
    }
    assert!(pmis > 100);
}
