package cli

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/spf13/cobra"

	"netagent/cmd/netagent/internal/config"
	"netagent/cmd/netagent/internal/container"
	"netagent/pkg/control"
	"netagent/pkg/inspect"
)

// Where each role has its own daemon, these commands ask all of them in turn, and these the one with the routers.
var (
	forEachDaemon = []string{"status", "show", "diff", "explain", string(control.Resync), string(control.ConfirmHost)}
	forRouters    = []string{string(control.Drain), string(control.Undrain)}
)

// namedRoles returns the roles that the command line or the program's name gives, or else all.
func (f *flags) namedRoles() []string {
	if f.roleFlag.Changed || stockRole() != "" {
		return f.roles
	}
	return []string{string(config.L3), string(config.DHCP), string(config.Metadata)}
}

// clients finds the daemons with any of the roles on the state_path that the flags describe, or else on the only one.
func (f *flags) clients(named []string) ([]control.Client, error) {
	if f.socket != "" {
		return []control.Client{control.Client(f.socket)}, nil
	}
	parsed, err := config.ParseRoles(named)
	if err != nil {
		return nil, exit{exitUsage, err}
	}
	roles := config.Names(parsed)
	var statePath string
	var configErr error
	switch {
	case f.statePath != "":
		statePath, err = filepath.Abs(f.statePath)
	case len(f.sources) == 0 && f.topology == "":
		return control.Find(roles, "", control.RunDirectory)
	default:
		var loaded *config.Config
		loaded, err = f.load()
		if err == nil {
			statePath, configErr = loaded.Shared().StatePath, loaded.Err()
		}
	}
	if err != nil {
		return nil, err
	}
	found, err := control.Find(roles, statePath, control.RunDirectory, container.SpareRunDirectory(statePath))
	// A file that has been spoilt since the start must not keep an operator from asking.
	if err != nil && configErr != nil {
		return nil, exit{exitUsage, configErr}
	}
	return found, err
}

// client is clients for a command that can ask only one daemon.
func (f *flags) client() (control.Client, error) {
	found, err := f.clients(f.namedRoles())
	if err != nil {
		return "", err
	}
	return only(found)
}

func only(found []control.Client) (control.Client, error) {
	if len(found) > 1 {
		return "", errors.New("each role has its own daemon here: choose one with --role")
	}
	return found[0], nil
}

// ask runs a query against the daemons that the command is for.
func (f *flags) ask(ctx context.Context, command *cobra.Command, run query, args []string) error {
	found, err := f.clients(f.namedRoles())
	if err == nil && len(found) > 1 && slices.Contains(forRouters, command.Name()) {
		found, err = f.clients([]string{string(config.L3)})
	}
	if err != nil {
		return err
	}
	if len(found) > 1 && slices.Contains(forEachDaemon, command.Name()) {
		return askEach(ctx, found, f.output(command), run, args)
	}
	daemon, err := only(found)
	if err != nil {
		return err
	}
	return run(ctx, daemon, f.output(command), args)
}

// askEach leaves out the daemons that do not know the subject, unless none does, and any answer that repeats another.
func askEach(ctx context.Context, daemons []control.Client, out output, run query, args []string) (verdict error) {
	var answers []string
	var unknown string
	var unknownErr error
	known := false
	for _, daemon := range daemons {
		var answer bytes.Buffer
		part := out
		part.Writer = &answer
		err := run(ctx, daemon, part, args)
		if end, _ := errors.AsType[exit](err); end.code == exitNotFound || errors.Is(err, inspect.ErrNotFound) {
			unknown, unknownErr = answer.String(), err
			continue
		}
		known = true
		if _, silent := errors.AsType[exit](err); err != nil && !silent {
			verdict = err // a cause says more than an exit code
		}
		verdict = cmp.Or(verdict, err)
		if answer.Len() > 0 && !slices.Contains(answers, answer.String()) {
			answers = append(answers, answer.String())
		}
	}
	if !known {
		answers, verdict = []string{unknown}, unknownErr
	}
	_, err := fmt.Fprint(out, strings.Join(answers, "\n"))
	return cmp.Or(err, verdict)
}
