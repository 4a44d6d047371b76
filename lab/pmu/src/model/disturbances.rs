//! What changes a PMU's registers beside its own CPU's instructions.

use super::{Branch, BranchKind, Disturbance, FREEZE_IN_SMM, Pmu, Register, Tick, Variation};

impl Pmu {
    /// The same PMU on a machine that varies as real ones do.
    #[must_use]
    pub fn varying(self, variation: Variation) -> Self {
        Self { variation: Some(variation), ..self }
    }

    /// How this CPU varies, if it does.
    pub fn variation(&mut self) -> Option<&mut Variation> {
        self.variation.as_mut()
    }

    /// An interrupt or a fault is delivered, and real CPUs count that as a branch that retired.
    pub fn take_interrupt(&mut self, user: bool) {
        let delivery =
            Tick { user, retired: true, branch: true, timeless: true, ..Tick::default() };
        for _ in 0..self.variation().map_or(0, Variation::overcount) {
            self.count(&delivery, self.programmed);
        }
    }

    /// Whether a counter is set to count the other thread of this core too.
    pub fn watches_sibling(&self) -> bool {
        self.any_thread != 0
    }

    /// Counts a tick of the other thread of this core.
    pub fn count_sibling(&mut self, tick: &Tick) {
        self.count(&Tick { timeless: true, ..*tick }, self.any_thread);
    }

    /// Software has unmasked LVTPC.
    pub fn notice_unmasking(&mut self) {
        if self.shape.zen.is_none()
            && self.global_status & self.interrupting != 0
            && self.variation().is_some_and(|variation| variation.raises_on_unmask())
        {
            self.pmi_in_flight.get_or_insert(0);
        }
    }

    /// Lets a disturbance happen, and says whether a PMI reached the local APIC meanwhile.
    pub fn suffer(&mut self, disturbance: Disturbance, user: bool) -> bool {
        match disturbance {
            // KVM intercepts SMIs, so their handler is part of the host.
            Disturbance::Smi(ticks) if self.in_guest => {
                self.change_sides(false);
                let interrupted = self.run_smi_handler(ticks);
                self.change_sides(true);
                interrupted
            }
            Disturbance::StatusFlag(_) if self.shape.zen.is_some() => false,
            Disturbance::StatusFlag(bit) => {
                self.global_status |= 1 << bit;
                false
            }
            Disturbance::Smi(ticks) => {
                self.take_interrupt(user);
                self.run_smi_handler(ticks)
            }
        }
    }

    /// With the freeze on, the SDM has RSM set every enable bit, not restore them.
    fn run_smi_handler(&mut self, ticks: u32) -> bool {
        const SMRAM: u64 = 0x7b00_8000;

        self.smis += 1;
        if self.debug_ctl & FREEZE_IN_SMM != 0 {
            self.write(Register::GlobalCtrl, self.shape.enable_bits()).expect("they are valid");
            return self.take_pmi_in_flight();
        }
        let mut interrupted = false;
        for branch in (0..ticks).map(|tick| tick % 8 == 0) {
            // Only a model's own stack is known to record in SMM.
            if branch && !self.shape.recent && self.shape.zen.is_none() {
                self.take_branch(&Branch {
                    kind: BranchKind::Jump,
                    from: SMRAM + 32,
                    to: SMRAM,
                    begins_in_user: false,
                    ends_in_user: false,
                    mispredicted: false,
                });
            }
            interrupted |= self.tick(&Tick { retired: true, branch, ..Tick::default() });
        }
        interrupted
    }
}
