package oracle

import (
	"iter"
	"slices"
)

// shrink returns a smaller program that fails in the same way. It works on the program itself, since rapid's own shrinking takes
// thousands of runs, and each of these needs two databases.
func shrink(p program, stillFails func(program) bool) program {
	for done := false; !done; {
		done = true
		for tried := 0; ; {
			candidates := slices.Collect(simplerPrograms(p))
			if tried >= len(candidates) {
				break
			}
			if stillFails(candidates[tried]) {
				p, done = candidates[tried], false
			} else {
				tried++
			}
		}
	}
	return p
}

func simplerPrograms(p program) iter.Seq[program] {
	return func(yield func(program) bool) {
		var all []program
		for _, steps := range simplerSteps(p.Steps) {
			simpler := p
			simpler.Steps = steps
			all = append(all, simpler)
		}
		all = append(all, variants(p, func(p *program) { p.Spares = 0 }, func(p *program) { p.ReclaimIdle = false },
			func(p *program) { p.Mode = "" }, func(p *program) { p.Tenancy = "" }, func(p *program) { p.Role = false })...)
		slices.Values(all)(yield)
	}
}

// simplerSteps returns the lists that differ from steps in one place, those that lose the most first.
func simplerSteps(steps []step) (lists [][]step) {
	replace := func(i int, with ...step) { lists = append(lists, slices.Concat(steps[:i], with, steps[i+1:])) }
	for i := range slices.Backward(steps) {
		replace(i)
	}
	for i, s := range steps {
		for _, inner := range simplerSteps(s.Steps) {
			simpler := s
			simpler.Steps = inner
			replace(i, simpler)
		}
		if len(s.Steps) > 0 {
			replace(i, s.Steps...)
		}
		for j := range s.SQL {
			if simpler := s; len(s.SQL) > 1 {
				simpler.SQL = slices.Concat(s.SQL[:j], s.SQL[j+1:])
				replace(i, simpler)
			}
		}
		for _, simpler := range variants(s, func(s *step) { s.Tenant = "" }, func(s *step) { s.Option = "" },
			func(s *step) { s.Mishap = "" }, func(s *step) { s.Outer = false }) {
			replace(i, simpler)
		}
	}
	return lists
}

// variants returns a copy of v for each change that makes a difference to it.
func variants[T any](v T, changes ...func(*T)) (all []T) {
	for _, change := range changes {
		changed := v
		change(&changed)
		if toJSON(changed) != toJSON(v) {
			all = append(all, changed)
		}
	}
	return all
}
