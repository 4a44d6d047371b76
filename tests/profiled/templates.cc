// SPDX-License-Identifier: Apache-2.0 OR BSD-3-Clause
// templates TURNS
//
// Spins in a template, a method, an operator and two overloads.
#include <stdlib.h>

#define SPIN(turns) for (volatile long turn = 0; turn < (turns); turn = turn + 1) {}

namespace shapes {
template <typename Number> [[gnu::noipa]] Number measure(Number turns) { SPIN(turns) return turns; }

struct Circle {
	[[gnu::noipa]] void roll(long turns) const { SPIN(turns) }
	[[gnu::noipa]] void operator()(long turns) { SPIN(turns) }
};
}

namespace {
[[gnu::noipa]] void overload(long turns) { SPIN(turns) }
[[gnu::noipa]] void overload(const char *turns) { long number = atol(turns); SPIN(number) }
}

int main(int argc, char **argv)
{
	long turns = shapes::measure(atol(argv[argc - 1]));
	shapes::Circle circle;

	circle.roll(turns);
	circle(turns);
	overload(turns);
	overload(argv[argc - 1]);
}
