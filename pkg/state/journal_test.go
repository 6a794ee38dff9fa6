package state

import (
	"bytes"
	"encoding/json"
	"os"
	"slices"
	"strings"
	"testing"
)

// numbers is a record to which each change adds a number.
type numbers []int

func (n *numbers) Replay(changes []json.RawMessage) error {
	for _, change := range changes {
		var added int
		if err := json.Unmarshal(change, &added); err != nil {
			return err
		}
		*n = append(*n, added)
	}
	return nil
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func expectLoaded(t *testing.T, store *Store, want ...int) {
	t.Helper()
	if got := Load[numbers](store, "kind")[good]; !slices.Equal(got, want) {
		t.Fatalf("loaded %v, want %v", got, want)
	}
}

// journaled returns a store whose file has the record 1 and the changes 2 and 3.
func journaled(t *testing.T) (_ *Store, path string, text []byte) {
	store, _ := open(t, t.TempDir())
	check(t, Save(store, "kind", good, numbers{1}))
	check(t, Append(store, "kind", good, []int{2, 3}))
	path = store.savedPath("kind", good)
	text, err := os.ReadFile(path)
	check(t, err)
	return store, path, text
}

func TestAJournalGoesOnAfterARestart(t *testing.T) {
	earlier, _, text := journaled(t)
	if !strings.HasSuffix(string(text), "\"data\":[1]}\n{\"format\":2,\"change\":2}\n{\"format\":2,\"change\":3}\n") {
		t.Errorf("the format has changed: %s", text)
	}
	store, _ := open(t, earlier.path)
	expectLoaded(t, store, 1, 2, 3)
	check(t, Append(store, "kind", good, []int{4}))
	expectLoaded(t, store, 1, 2, 3, 4)
	if host, others := store.SavedHost("kind"), store.Journaled("other"); host != "here" || others != nil {
		t.Errorf("the host is %q, and another kind has the journals %v", host, others)
	}
}

func TestATornRecordIsAllThatIsLost(t *testing.T) {
	store, path, text := journaled(t)
	for length := bytes.IndexByte(text, '\n') + 1; length < len(text); length++ {
		check(t, os.WriteFile(path, text[:length], 0o600))
		expectLoaded(t, store, []int{1, 2}[:bytes.Count(text[:length], []byte("\n"))]...)
		if torn := text[length-1] != '\n'; torn != (Append(store, "kind", good, []int{9}) != nil) {
			t.Fatalf("an append to %q", text[:length])
		}
	}
}

func TestADamagedOrNewerJournalIsSetAside(t *testing.T) {
	for line, reason := range map[string]string{
		`{"format":2,"cha`: "damaged", `{"format":2}`: "damaged", `{"format":2,"change":"x"}`: "damaged", `{"format":3,"change":4}`: "newer release",
	} {
		earlier, path, text := journaled(t)
		check(t, os.WriteFile(path, append(text, line+"\n"...), 0o600))
		store, log := open(t, earlier.path)
		expectLoaded(t, store)
		if !strings.Contains(log.String(), reason) {
			t.Errorf("for %s the log lacks %q: %s", line, reason, log)
		}
	}
}

func TestNothingIsAppendedToAFileThatIsNotAsItWasLeft(t *testing.T) {
	for name, spoil := range map[string]func(path string) error{
		"removed":   os.Remove,
		"shortened": func(path string) error { return os.Truncate(path, 1) },
		"linked":    func(path string) error { return os.Link(path, path+".link") },
	} {
		store, path, text := journaled(t)
		check(t, spoil(path))
		if Append(store, "kind", good, []int{4}) == nil {
			t.Errorf("a file that was %s took a change", name)
		}
		check(t, store.WriteFile(path, text, 0o600))
		if Append(store, "kind", good, []int{5}) == nil {
			t.Errorf("a file that was %s took a change after it had missed one", name)
		}
	}
}

func TestAJournalIsBounded(t *testing.T) {
	store, path, _ := journaled(t)
	for range minJournal {
		if Append(store, "kind", good, make([]int, 100)) != nil {
			break
		}
	}
	if info, err := os.Stat(path); err != nil || info.Size() < minJournal/2 || info.Size() > 2*minJournal {
		t.Errorf("the file: %+v, %v", info, err)
	}
}

// FuzzParse also requires that whatever is read keeps its first changes when its end is cut off.
func FuzzParse(f *testing.F) {
	const record = `{"format":1,"host":"h","boot_id":"b","data":[1]}` + "\n"
	for _, journal := range []string{"", `{"format":2,"change":2}` + "\n" + `{"format":2,"change":3}` + "\n", `{"form`, "\n\n", "null\n"} {
		f.Add([]byte(record+journal), uint(7))
	}
	f.Fuzz(func(t *testing.T, text []byte, cut uint) {
		whole, length, err := parse[numbers](text)
		if err != nil {
			return
		}
		if length.file != len(text) || length.record > length.file {
			t.Fatalf("%d bytes have the extent %+v", len(text), length)
		}
		shorter := text[:len(text)-int(cut%uint(length.file-length.record+1))]
		part, _, err := parse[numbers](shorter)
		if err != nil || len(part.Data) > len(whole.Data) || !slices.Equal(part.Data, whole.Data[:len(part.Data)]) {
			t.Fatalf("%q gives %v (%v), and the whole %v", shorter, part.Data, err, whole.Data)
		}
	})
}
