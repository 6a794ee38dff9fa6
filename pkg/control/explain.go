package control

import (
	"context"
	"net/http"

	"netagent/pkg/inspect"
)

// Explain asks about a guest's packet. The error may match inspect.ErrAmbiguous, inspect.ErrBadQuestion or inspect.ErrNotFound.
func (c Client) Explain(ctx context.Context, question inspect.Question) (inspect.Explanation, error) {
	from, _ := question.From.MarshalText()
	values := QueryValues(question.Query)
	values.Del("id")
	values.Set("subject", question.Text)
	values.Set("destination", question.Destination)
	values.Set("protocol", question.Protocol)
	values.Set("from", string(from))
	return call[inspect.Explanation](ctx, c, http.MethodGet, "/explain?"+values.Encode())
}

func explain(r *http.Request, daemon Daemon) (inspect.Explanation, error) {
	question := inspect.Question{Query: QueryOf(r), Destination: r.FormValue("destination"), Protocol: r.FormValue("protocol")}
	question.Text = r.FormValue("subject")
	if err := question.From.UnmarshalText([]byte(r.FormValue("from"))); err != nil {
		return inspect.Explanation{}, err
	}
	return daemon.Explain(r.Context(), question)
}

// Staleness returns the reasons why what this host knows may be out of date.
func (s Status) Staleness() (findings []inspect.Finding) {
	if fault, faulty := s.sourceFault(); faulty {
		fault.Text += "; changes made since then have not reached this host"
		return []inspect.Finding{fault}
	}
	for _, reason := range s.Unready() {
		findings = append(findings, inspect.Finding{Kind: "sync", Text: reason})
	}
	return findings
}
