package ipoib

import "golang.org/x/time/rate"

// maxBudgets is far above the pods of a node, and bounds one that makes up MACs.
const maxBudgets = 4096

// A budget limits what one pod may ask of other hosts and of the subnet manager.
type budget struct {
	resolutions, lookups *rate.Limiter
}

func (l *lane) budgetOf(pod MAC) *budget {
	b := l.budgets[pod]
	if b == nil {
		if len(l.budgets) >= maxBudgets {
			clear(l.budgets)
		}
		b = &budget{resolutions: rate.NewLimiter(resolutionRate, resolutionBurst), lookups: rate.NewLimiter(lookupRate, lookupBurst)}
		l.budgets[pod] = b
	}
	return b
}

// spend takes one from a budget, or counts a drop.
func (l *lane) spend(limiter *rate.Limiter) bool {
	if !limiter.Allow() {
		l.drop(dropRateLimit)
		return false
	}
	return true
}

// ShareBudget charges what a pod asks under a new MAC to the budget of its old one.
// It could otherwise start afresh as often as it liked.
func (in *Instance) ShareBudget(old, mac MAC) {
	in.tellLanes(func(l *lane) { l.budgets[mac] = l.budgetOf(old) })
}
