package core

import "context"

// Own is the context of brief work that one of dblease's features does on its own account. A lease that is made with it may take
// an idle lease's connection. It counts only as the outermost context, so looking for it costs other work nothing.
type Own struct {
	context.Context
	Settings map[string]string // added to those of WithSettings
}

// JobRunner is the name under which a job runner's own statements are reported.
const JobRunner = "dblease job runner"

type txTenantKey struct{}

// AsTxTenant returns a context whose statements in a transaction run as that transaction's tenant, whichever the context names.
func AsTxTenant(ctx context.Context) context.Context {
	return context.WithValue(ctx, txTenantKey{}, true)
}

// TakesTxTenant reports whether the call's context comes from [AsTxTenant]. It is asked only of a call that would otherwise be refused.
func (c *Call) TakesTxTenant() bool { return c.Ctx.Value(txTenantKey{}) != nil }
