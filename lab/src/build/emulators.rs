//! The trees of the two emulators.

use super::tree::Recipe;

pub const BOCHS: Recipe = Recipe {
    name: "bochs",
    title: "Bochs",
    packages: &[
        "bochs",
        "bochs-term",
        "bochsbios",
        "vgabios",
        "ncurses-base",
        // These make its boot CD.
        "isolinux",
        "syslinux-common",
        "xorriso",
    ],
    // Bochs loads every plug-in that it finds, and this one would look for libraries in /usr.
    without: &["usr/lib/x86_64-linux-gnu/bochs/plugins/libbx_soundpulse"],
};

pub const QEMU: Recipe = Recipe {
    name: "qemu",
    title: "QEMU",
    packages: &["qemu-system-x86", "qemu-system-data", "seabios"],
    without: &["usr/bin/qemu-system-i386"],
};
