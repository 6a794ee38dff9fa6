//go:build !amd64 && !arm64

package sandbox

const architecture = 0

func systemCallRules() []rule { return nil }
