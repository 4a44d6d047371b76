//! Intel's and AMD's PMUs for the lab's emulated machines.
//!
//! [`model`] is the PMU, RAPL and Intel PT as the vendors' manuals describe them: plain
//! state, with no knowledge of Bochs, KVM or the shim. The rest of the crate attaches it to
//! Debian's Bochs when the library is preloaded into that.
//!
//! These environment variables configure it:
//!
//! | Variable | Meaning | Default |
//! |---|---|---|
//! | `LAB_PMU_SHAPE` | `skylake`, `icelake`, `sapphire`, `alderlake`, `zen2` or `zen4` | `skylake` |
//! | `LAB_PMU_SKID` | ticks from an overflow to its PMI | 0 |
//! | `LAB_SEED` | the seed of a machine that varies as real ones do | it does not vary |
//! | `LAB_THREADS` | the CPUs of each core, 1 or 2 | 1 |
//! | `LAB_PROFILE` | a file for counts of instructions by address | none are counted |

mod bochs;
pub mod model;
