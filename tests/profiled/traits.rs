//! `traits TURNS` spins in a generic function and in a method of a trait.

use std::hint::black_box;

trait Shape {
    fn roll(&self, turns: u64);
}

struct Circle;

impl Shape for Circle {
    #[inline(never)]
    fn roll(&self, turns: u64) {
        (0..turns).for_each(|turn| _ = black_box(turn));
    }
}

#[inline(never)]
fn measure<Number: Into<u64>>(turns: Number) {
    (1..=turns.into()).for_each(|turn| _ = black_box(turn));
}

fn main() {
    let turns: u32 = std::env::args().next_back().unwrap().parse().unwrap();
    Circle.roll(turns.into());
    measure(turns);
}
