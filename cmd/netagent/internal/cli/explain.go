package cli

import (
	"cmp"
	"context"
	"fmt"
	"net/netip"
	"strings"

	"github.com/spf13/cobra"

	"netagent/pkg/control"
	"netagent/pkg/inspect"
)

func explainCommand(f *flags) *cobra.Command {
	var question inspect.Question
	command := f.naming(f.printing(f.querying(&cobra.Command{
		Use:   "explain GUEST [DESTINATION[:PORT]]",
		Short: "Follow a guest's packet, and name the first thing that stops it",
		Long: `Follows a packet from a guest hop by hop: port, lease, router, route, firewall, NAT, VPN and gateway. It holds
each hop against the kernel and the rules of other programs, and asks the guest and the next hop by ARP or
neighbour solicitation. It sends nothing else. Without a destination it follows a ping to the outside, and
checks DNS and metadata too. Given FLOATING_IP[:PORT] alone, it follows the way in.

Name the guest by its port's name or ID, its instance's ID, an address or its MAC. A router or a network will do too.
Exits with 1 if it finds a cause of trouble, and with 4 if this host does not know the guest.`,
		Example: `  netagent explain web                      why does it not get out?
  netagent explain web db:5432              why does it not reach that guest?
  netagent explain 203.0.113.10:22          why is this floating IP dead?`,
		Args: cobra.MatchAll(cobra.RangeArgs(1, 2), func(_ *cobra.Command, args []string) error {
			for i, text := range args {
				name, _, err := inspect.CutPort(text, i > 0)
				if err == nil {
					_, err = inspect.ParseSubject(name)
				}
				if err != nil {
					return err
				}
			}
			return nil
		}),
		ValidArgsFunction: cobra.NoFileCompletions,
	}, func(ctx context.Context, daemon control.Client, out output, args []string) error {
		question.Query = f.query(args[0])
		question.Destination = strings.Join(args[1:], "")
		explanation, err := daemon.Explain(ctx, question)
		if err != nil {
			return err
		}
		verdict := failIf(explanation.Verdict == inspect.Trouble)
		if !explanation.Known {
			verdict = exit{code: exitNotFound}
		}
		return show(out, explanation, printExplanation, verdict)
	})))
	command.Flags().StringVar(&question.Protocol, "protocol", "", "the packet's `protocol`: tcp, udp, sctp or icmp (default: tcp with a port, else icmp)")
	command.Flags().TextVar(&question.From, "from", netip.Addr{}, "the client's `address` on the way in (default: one outside)")
	return command
}

func printExplanation(p *page, explanation inspect.Explanation) {
	table(p, explanation.Findings, []string{"RESULT", "ABOUT", "HOP", "FINDING"}, func(finding inspect.Finding) []string {
		result := "ok"
		if !finding.OK {
			result = "PROBLEM"
		} else if finding.Unchecked {
			result = "unchecked"
		}
		about := finding.Kind + " " + cmp.Or(shortName(finding.Name), shortID(finding.ID))
		return []string{result, strings.TrimSpace(about), string(finding.Hop), finding.Text}
	})
	fmt.Fprintln(p.writer)
	p.row(explanation.Conclusion)
}
