package spec

import (
	"errors"
	"fmt"
	"testing"
)

func TestAnItemsErrorHidesNoOther(t *testing.T) {
	item, other := &ItemError{Err: errors.New("item")}, errors.New("other")
	for _, test := range []struct {
		err   error
		items int
		only  bool
	}{
		{nil, 0, true},
		{other, 0, false},
		{fmt.Errorf("wrapped: %w", errors.Join(item, item)), 2, true},
		{fmt.Errorf("wrapped: %w", errors.Join(other, item)), 1, false},
	} {
		if items, only := ItemErrors(test.err); len(items) != test.items || only != test.only {
			t.Errorf("%q gives %v, %t", test.err, items, only)
		}
	}
}
