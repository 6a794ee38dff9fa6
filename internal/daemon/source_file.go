package daemon

import "errors"

func newFileSource(*daemon) (source, error) {
	return nil, errors.New("--topology is not available in this build")
}
