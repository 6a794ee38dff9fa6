package state

import (
	"bytes"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"netagent/internal/nettest"
	"netagent/pkg/neutron"
)

const (
	good neutron.ID = "11111111-1111-4111-8111-111111111111"
	bad  neutron.ID = "22222222-2222-4222-8222-222222222222"
)

func TestMain(m *testing.M) { nettest.Main(m) }

func open(t *testing.T, path string) (*Store, *bytes.Buffer) {
	t.Helper()
	log := new(bytes.Buffer)
	store, err := Open(path, "here", slog.New(slog.NewTextHandler(log, nil)))
	if err != nil {
		t.Fatal(err)
	}
	return store, log
}

func TestUnusableFilesAreSetAsideAndOthersLoad(t *testing.T) {
	for name, test := range map[string]struct{ text, reason string }{
		"truncated":    {`{"format":1,"host":"here","boot_id":"BOOT","data":[1,`, "truncated"},
		"empty":        {``, "truncated"},
		"wrong type":   {`{"format":1,"host":"here","boot_id":"BOOT","data":"text"}`, "damaged"},
		"newer":        {`{"format":2,"host":"here","boot_id":"BOOT","data":{"new":true}}`, "newer release"},
		"other host":   {`{"format":1,"host":"there","boot_id":"theirs","data":[1]}`, "there"},
		"other writer": {`{"hello":1}`, "not netagent's"},
		"other boot":   {`{"format":1,"host":"here","boot_id":"before","data":[1]}`, ""},
	} {
		t.Run(name, func(t *testing.T) {
			store, log := open(t, t.TempDir())
			if err := Save(store, "kind", good, []int{4, 2}); err != nil {
				t.Fatal(err)
			}
			path := store.savedPath("kind", bad)
			if err := os.WriteFile(path, []byte(strings.ReplaceAll(test.text, "BOOT", store.bootID)), 0o600); err != nil {
				t.Fatal(err)
			}
			if loaded := Load[[]int](store, "kind"); len(loaded) != 1 || loaded[good][1] != 2 {
				t.Errorf("loaded %v", loaded)
			}
			if _, err := os.Stat(path + rejectedSuffix); (err == nil) != (test.reason != "") {
				t.Errorf("the file that was set aside: %v", err)
			}
			if !strings.Contains(log.String(), test.reason) {
				t.Errorf("the log lacks %q: %s", test.reason, log)
			}
		})
	}
}

func TestFilesBelongToTheOwnerOfStatePath(t *testing.T) {
	nettest.NeedRoot(t)
	root := t.TempDir()
	if err := os.Chown(root, 123, 456); err != nil {
		t.Fatal(err)
	}
	store, _ := open(t, root)
	if err := store.WriteFile(store.Path("a", "b", "file"), []byte("x"), 0o644); err != nil {
		t.Fatal(err)
	}
	for _, path := range []string{"a", "a/b", "a/b/file"} {
		var stat syscall.Stat_t
		if err := syscall.Stat(store.Path(path), &stat); err != nil || stat.Uid != 123 || stat.Gid != 456 {
			t.Errorf("%s belongs to %d:%d (%v)", path, stat.Uid, stat.Gid, err)
		}
	}
}

func TestAFullDiskKeepsTheOldFile(t *testing.T) {
	root := t.TempDir()
	nettest.Place("").Sh(t, "mount -t tmpfs -o size=16k tmpfs %s", root)
	defer nettest.Place("").Sh(t, "umount %s", root)
	store, _ := open(t, root)
	if err := Save(store, "kind", good, "old"); err != nil {
		t.Fatal(err)
	}
	large := strings.Repeat("x", 1<<20)
	first, second := Save(store, "kind", good, large), Save(store, "kind", good, large)
	if first == nil || second == nil || first.Error() != second.Error() || !strings.Contains(first.Error(), "no space") {
		t.Errorf("two saves failed with %v and %v, want the same lack of space", first, second)
	}
	if err := store.Fault(); !errors.Is(err, syscall.ENOSPC) {
		t.Errorf("the fault is %v", err)
	}
	if loaded := Load[string](store, "kind"); loaded[good] != "old" {
		t.Errorf("loaded %v", loaded)
	}
	if err := errors.Join(Save(store, "kind", good, "new"), store.Fault()); err != nil {
		t.Errorf("with room again: %v", err)
	}
}

func TestAReadOnlyDiskIsAFaultButServes(t *testing.T) {
	root := t.TempDir()
	box := nettest.Place("")
	box.Sh(t, "mount -t tmpfs tmpfs %s", root)
	defer box.Sh(t, "umount %s", root)
	store, _ := open(t, root)
	if err := errors.Join(Save(store, "kind", good, "old"), store.Fault()); err != nil {
		t.Fatal(err)
	}
	box.Sh(t, "mount -o remount,ro %s", root)
	store, _ = open(t, root)
	if loaded, fault := Load[string](store, "kind"), store.Fault(); loaded[good] != "old" || !errors.Is(fault, syscall.EROFS) {
		t.Errorf("loaded %v, with the fault %v", loaded, fault)
	}
	if err := store.Delete("kind", bad); err != nil {
		t.Errorf("deleting what is not there: %v", err)
	}
	if missing, _ := open(t, filepath.Join(root, "missing")); missing.Fault() == nil {
		t.Error("a state_path that cannot be made is no fault")
	}
}

func TestStateSavedUnderAnotherNameSinceTheBootServesAndTellsTheName(t *testing.T) {
	store, _ := open(t, t.TempDir())
	if host := store.SavedHost("kind"); host != "" {
		t.Errorf("with no file, the host is %q", host)
	}
	if err := Save(store, "kind", good, "old"); err != nil {
		t.Fatal(err)
	}
	store.host = "renamed"
	if loaded, host := Load[string](store, "kind"), store.SavedHost("kind"); loaded[good] != "old" || host != "here" {
		t.Errorf("loaded %v, of the host %q", loaded, host)
	}
}

func TestLinksAndPipesOfAnotherUserLeadNowhere(t *testing.T) {
	nettest.NeedRoot(t)
	statePath, elsewhere, roots := t.TempDir(), t.TempDir(), t.TempDir()
	store, _ := open(t, statePath)
	box := nettest.Place("")
	box.Sh(t, "echo secret >%s/file", roots)
	for _, folder := range []string{statePath, elsewhere} {
		box.Sh(t, "cd %s && chown 123 . && ln -s %s link && mkfifo pipe", folder, roots)
		_, readErr := store.ReadFile(folder + "/link/file")
		_, pipeErr := store.ReadFile(folder + "/pipe")
		for what, err := range map[string]error{
			"read": readErr, "pipe": pipeErr, "write": store.WriteFile(folder+"/link/file", nil, 0o644),
			"mkdir": store.MkdirAll(folder + "/link/new"), "remove": store.RemoveAll(folder + "/link/file"),
		} {
			if err == nil {
				t.Errorf("%s in %s worked", what, folder)
			}
		}
		if err := store.WriteFile(folder+"/new/file", nil, 0o644); err != nil {
			t.Error(err)
		}
	}
	if found := box.Sh(t, "cd %s && ls && cat file", roots); found != "file\nsecret" {
		t.Errorf("root's folder holds %q", found)
	}
}

func TestAMissingStatePathIsMadeAgain(t *testing.T) {
	statePath := filepath.Join(t.TempDir(), "state")
	store, _ := open(t, statePath)
	for name, write := range map[string]func() error{
		"a file":   func() error { return Save(store, "kind", good, "new") },
		"a folder": func() error { return store.MkdirAll(store.Path("folder")) },
		"a link":   func() error { return store.Symlink("target", store.Path("link")) },
	} {
		if err := errors.Join(os.RemoveAll(statePath), write(), store.Fault()); err != nil {
			t.Errorf("%s: %v", name, err)
		}
	}
}
