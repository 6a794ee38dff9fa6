package cli

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"reflect"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"netagent/cmd/netagent/internal/top"
	"netagent/pkg/control"
	"netagent/pkg/inspect"
	"netagent/pkg/neutron"
)

const (
	shortestInterval = 100 * time.Millisecond
	// defaultRows is for each table, where no screen sets a limit.
	defaultRows = 20
)

// topView is how the operator wants to look.
type topView struct {
	interval time.Duration
	order    string
	rows     int
	// target has no Kind for the whole host.
	target inspect.Target
}

func topCommand(f *flags) *cobra.Command {
	var view topView
	command := f.watching(&cobra.Command{
		Use:   "top [ROUTER|NETWORK|GUEST]",
		Short: "Show the busiest routers and guests, live",
		Long: "Shows bandwidth, tracked connections, drops, and DHCP, DNS and metadata requests, by router and by guest,\n" +
			"until Ctrl-C. With --json, or with no terminal, it prints one reading and ends. Nothing is counted\n" +
			"for it while it does not run.",
		Example: "  netagent top --sort connections       who fills conntrack?\n  netagent top edge                     only the router 'edge' and its guests",
		Args: cobra.MatchAll(cobra.MaximumNArgs(1), lastIsName, func(*cobra.Command, []string) error {
			switch {
			case !slices.Contains(top.Orders, top.Order(view.order)):
				return fmt.Errorf("--sort %q is none of %s", view.order, top.Orders)
			case view.interval < shortestInterval:
				return fmt.Errorf("--interval must be at least %s", shortestInterval)
			case view.rows < 0:
				return errors.New("--rows must not be negative")
			}
			return nil
		}),
		ValidArgsFunction: cobra.NoFileCompletions,
	}, func(ctx context.Context, daemons control.Clients, out output, args []string) (err error) {
		if len(args) > 0 {
			view.target, err = daemons.Resolve(ctx, f.query(args[0]))
		} else if f.network != "" {
			view.target, err = daemons.Resolve(ctx, inspect.Query{Text: f.network, Kinds: []string{inspect.KindNetwork}, Project: f.project})
		}
		if err != nil {
			return err
		}
		// --timeout is for each question to the daemon.
		ctx, stop := untilInterrupted(ctx)
		defer stop()
		return view.run(ctx, out, func() ([]inspect.Layout, []inspect.Target, error) {
			asking, cancel := context.WithTimeout(ctx, f.timeout)
			defer cancel()
			layouts, layoutsErr := daemons.Layouts(asking)
			ports, portsErr := daemons.Guests(asking)
			return slices.DeleteFunc(layouts, func(l inspect.Layout) bool { return !view.covers(l, f.project) }), ports, cmp.Or(layoutsErr, portsErr)
		})
	})
	command.Flags().DurationVar(&view.interval, "interval", time.Second, "how long one reading takes")
	command.Flags().StringVar(&view.order, "sort", string(top.Orders[0]), fmt.Sprintf("the `figure` to sort by: one of %s", top.Orders))
	command.Flags().IntVar(&view.rows, "rows", 0, "the most rows of each table (default: what fits the screen, or 20; all with --json)")
	return command
}

// untilInterrupted drops the context's deadline, and ends at Ctrl-C, SIGTERM or the terminal's end.
func untilInterrupted(ctx context.Context) (context.Context, context.CancelFunc) {
	return signal.NotifyContext(context.WithoutCancel(ctx), os.Interrupt, unix.SIGTERM, unix.SIGHUP)
}

// screenOf returns nil unless the writer is a terminal.
func screenOf(writer io.Writer) *unix.Winsize {
	if file, isFile := writer.(*os.File); isFile {
		if size, err := unix.IoctlGetWinsize(int(file.Fd()), unix.TIOCGWINSZ); err == nil {
			return size
		}
	}
	return nil
}

// covers takes the routers of a network too, and every network where a router's may be among them.
func (v topView) covers(layout inspect.Layout, project string) bool {
	switch v.target.Kind {
	case "":
		return strings.HasPrefix(layout.ProjectID, project)
	case inspect.KindRouter:
		return layout.ID == v.target.ID || layout.Kind == inspect.KindNetwork
	}
	network := cmp.Or(v.target.NetworkID, v.target.ID)
	return slices.ContainsFunc(layout.Devices, func(d inspect.Device) bool { return d.NetworkID == network })
}

// withoutOtherNetworks leaves of the networks only those that the one router is on.
func withoutOtherNetworks(layouts []inspect.Layout) []inspect.Layout {
	joined := map[neutron.ID]bool{}
	for _, layout := range layouts {
		for _, device := range layout.Devices {
			joined[device.NetworkID] = joined[device.NetworkID] || layout.Kind == inspect.KindRouter && device.Side == inspect.Inside
		}
	}
	return slices.DeleteFunc(layouts, func(l inspect.Layout) bool { return l.Kind == inspect.KindNetwork && !joined[l.ID] })
}

// withoutOtherGuests drops what a router's counters tell of guests that were not asked for.
func (v topView) withoutOtherGuests(guests []top.Guest, layouts []inspect.Layout) []top.Guest {
	leadsOut := func(layout inspect.Layout) bool {
		return slices.ContainsFunc(layout.Devices, func(d inspect.Device) bool {
			return d.NetworkID == v.target.ID && (d.Side == inspect.Outside || d.Side == inspect.SharedOutside)
		})
	}
	switch {
	case v.target.Kind == inspect.KindPort:
		return slices.DeleteFunc(guests, func(g top.Guest) bool {
			return g.NetworkID != v.target.NetworkID || !slices.Contains(v.target.Addresses, g.Address)
		})
	case v.target.Kind == inspect.KindNetwork && !slices.ContainsFunc(layouts, leadsOut):
		return slices.DeleteFunc(guests, func(g top.Guest) bool { return g.NetworkID != v.target.ID })
	}
	return guests
}

func (v topView) run(ctx context.Context, out output, ask func() ([]inspect.Layout, []inspect.Target, error)) error {
	var session *top.Session
	var measured []inspect.Layout
	var ports []inspect.Target
	defer func() { session.Close() }()
	for {
		layouts, known, askErr := ask()
		if v.target.Kind == inspect.KindRouter {
			layouts = withoutOtherNetworks(layouts)
		}
		// The kernel's counters go on while the daemon restarts.
		if askErr != nil && session == nil {
			return askErr
		} else if askErr == nil {
			ports = known
		}
		if askErr == nil && (session == nil || !reflect.DeepEqual(layouts, measured)) {
			session.Close()
			session, measured = top.Begin(layouts), layouts
		}
		result, err := session.Next(ctx, v.interval, ports)
		if err != nil {
			return nil //nolint:nilerr // It was interrupted, which is how it ends.
		}
		result.Guests = v.withoutOtherGuests(result.Guests, measured)
		if askErr != nil {
			result.Notes = append(result.Notes, "routers and names may be out of date: "+askErr.Error())
		}
		screen := screenOf(out.Writer)
		if out.json {
			return show(out, v.arrange(result, v.rows), printTop, nil)
		} else if screen == nil {
			return show(out, v.arrange(withoutIdle(result), cmp.Or(v.rows, defaultRows)), printTop, nil)
		}
		if err := v.draw(out, withoutIdle(result), screen); err != nil {
			return err
		}
	}
}

// withoutIdle keeps the routers, so that a quiet host does not look empty.
func withoutIdle(result top.Result) top.Result {
	result.Networks = slices.DeleteFunc(result.Networks, func(n top.Network) bool { return n.Requests == top.Requests{} })
	return result
}

// arrange sorts, and cuts each list unless rows is zero.
func (v topView) arrange(result top.Result, rows int) top.Result {
	result.Sort(top.Order(v.order))
	if rows > 0 {
		result.Routers = result.Routers[:min(len(result.Routers), rows)]
		result.Networks = result.Networks[:min(len(result.Networks), rows)]
		result.Guests = result.Guests[:min(len(result.Guests), rows)]
	}
	return result
}

func (v topView) draw(to io.Writer, result top.Result, screen *unix.Winsize) error {
	const home, clearLine, clearBelow = "\x1b[H", "\x1b[K", "\x1b[J"
	// A terminal may not know its size.
	height, width := int(cmp.Or(screen.Row, 24)), int(cmp.Or(screen.Col, 132))
	const tables, otherLines = 3, 9
	rows := cmp.Or(v.rows, max(1, (height-otherLines-len(result.Notes))/tables))
	var page bytes.Buffer
	if err := show(output{Writer: &page}, v.arrange(result, rows), printTop, nil); err != nil {
		return err
	}
	frame := home
	for line := range strings.Lines(page.String()) {
		characters := []rune(strings.TrimSuffix(line, "\n"))
		frame += string(characters[:min(len(characters), width-1)]) + clearLine + "\n"
	}
	_, err := io.WriteString(to, frame+clearBelow)
	return err
}

func printTop(p *page, result top.Result) {
	p.row(fmt.Sprintf("%s, over %.1f s. IN and OUT are in bits, and all but CONNS are per second.", result.At.Format(time.TimeOnly), result.Seconds))
	figures := []string{"IN", "OUT", "PACKETS", "CONNS", "DROPS", "DHCP", "DNS", "META"}
	table(p, result.Routers, slices.Concat([]string{"ROUTER"}, figures, []string{"NAME"}), func(r top.Router) []string {
		return slices.Concat([]string{shortID(r.ID)}, loadCells(r.Load), []string{shortName(r.Name)})
	})
	table(p, result.Guests, slices.Concat([]string{"GUEST"}, figures, []string{"ROUTER", "NETWORK", "NAME"}), func(g top.Guest) []string {
		guest := g.MAC.String()
		if g.Address.IsValid() {
			guest = g.Address.String()
		}
		return slices.Concat([]string{guest}, loadCells(g.Load), []string{shortID(g.RouterID), shortID(g.NetworkID), shortName(cmp.Or(g.Name, g.Owner))})
	})
	table(p, result.Networks, []string{"NETWORK", "DHCP", "DNS", "META", "NAME"}, func(n top.Network) []string {
		return []string{shortID(n.ID), amount(n.DHCP), amount(n.DNS), amount(n.Metadata), shortName(n.Name)}
	})
	table(p, result.Notes, []string{"NOTES"}, func(note string) []string { return []string{note} })
}

func shortID(id neutron.ID) string { return fmt.Sprintf("%.8s", id) }

func loadCells(l top.Load) []string {
	connections := ""
	if l.Connections != nil {
		connections = strconv.Itoa(*l.Connections)
	}
	return []string{amount(l.InBits), amount(l.OutBits), amount(l.Packets), connections, amount(l.Drops), amount(l.DHCP), amount(l.DNS), amount(l.Metadata)}
}

// amount has three digits and an SI prefix.
func amount(value float64) string {
	prefixes := []string{"", "k", "M", "G", "T"}
	for value >= 999.5 && len(prefixes) > 1 {
		value /= 1000
		prefixes = prefixes[1:]
	}
	return strconv.FormatFloat(value, 'g', 3, 64) + prefixes[0]
}
