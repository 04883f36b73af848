package core

import "context"

// Own is the context of brief work that one of dblease's features does on its own account. A lease that is made with it may take
// an idle lease's connection. It counts only as the outermost context, so looking for it costs other work nothing.
type Own struct {
	context.Context
	Settings map[string]string // added to those of WithSettings
}
