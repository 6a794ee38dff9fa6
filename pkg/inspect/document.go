package inspect

// Document is a file of a bug report.
type Document struct {
	Name string `json:"name"`
	Text string `json:"text"`
	// Error says why Text is missing or incomplete.
	Error string `json:"error,omitempty"`
}
