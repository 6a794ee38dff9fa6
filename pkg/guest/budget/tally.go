package budget

// Tally counts by key, and holds no memory while every count is zero. It has no lock of its own.
type Tally[K comparable] map[K]int

// Add changes a key's count by n.
func (t *Tally[K]) Add(key K, n int) {
	if *t == nil {
		*t = Tally[K]{}
	}
	(*t)[key] += n
	if (*t)[key] == 0 {
		delete(*t, key)
	}
	if len(*t) == 0 {
		*t = nil
	}
}
