//! Makes up profiles.

use std::fs;
use std::path::Path;

use guest_processes::{Event, Update};
use vm_profile::format::{self, GuestStack, LogWriter, Record, Sample, Setting};

const KERNEL: u64 = 0xffff_ffff_8100_0000;
pub const FUNCTIONS: u64 = 100;

/// Two processes take turns. Each sample is eight frames deep in the guest's kernel, at any address
/// of one of its functions.
pub fn write_profile(folder: &Path, samples: u64, names: [&str; 2]) {
    let symbols = (0..=FUNCTIONS).map(|index| format!("{:x} T f{index}\n", KERNEL + 256 * index));
    fs::write(folder.join(format::GUEST_SYMBOLS), symbols.collect::<String>()).unwrap();
    let mut log = LogWriter::create(&folder.join(format::SAMPLES)).unwrap();
    let mut processes = LogWriter::create(&folder.join(format::PROCESSES)).unwrap();
    log.append(&Record::Setting(Setting { period: 10, ..Setting::default() }.into())).unwrap();
    for (pid, name) in (1..).zip(names) {
        processes
            .append(&Update::Event(0, Event::Named { pid, name: name.into(), by_exec: true }))
            .unwrap();
    }

    let mut random = fastrand::Rng::with_seed(1);
    for time in 0..samples {
        processes
            .append(&Update::Event(time, Event::Runs { pid: 1 + u32::from(time % 4 == 0), cpu: 0 }))
            .unwrap();
        let functions = [random.u64(..FUNCTIONS)].into_iter().chain(1..8);
        let kernel =
            functions.map(|function| KERNEL + 256 * function + random.u64(1..256)).collect();
        let guest = Some(GuestStack { kernel, ..GuestStack::default() });
        log.append(&Record::Sample(Sample { time, guest, ..Sample::default() })).unwrap();
    }
    log.append(&Record::LostSamples(7)).unwrap();
    log.append(&Record::End).unwrap();
}
