"""From a log to a policy: reading it, learning from it, judging the policy, and handing it over."""
